"""What a reference file says besides its answers: the models' API names, and the prompts they were given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from servedby.bank.reference import Batch, Sample
from servedby.fingerprint.challenges import COUNTS, Wording, wording_of

# Challenges run to about 700 characters. A longer prompt has a prefix, whether or not the sample says so.
LONGEST_CLEAN_PROMPT = 2000


class Catalogue:
    """Takes notes on batches as they stream past on their way to the fit."""

    def __init__(self) -> None:
        self.api_names: dict[str, set[str]] = defaultdict(set)
        self.enrolled: set[str] = set()
        self._models_asked: dict[Wording, set[str]] = defaultdict(set)

    def note(self, batches: Iterable[Batch], *, enrolled: bool = False) -> Iterator[Batch]:
        for batch in batches:
            self.api_names[batch.model.id] |= batch.api_names

            # A change of wordings restarts every drift baseline, so enrolling must not cause one.
            if enrolled:
                self.enrolled.add(batch.model.id)
            else:
                for wording in filter(None, map(_clean_wording, batch.samples)):
                    self._models_asked[wording].add(batch.model.id)

            yield batch

    def wordings(self) -> tuple[Wording, ...]:
        """Those that most of the bank has answered, so that one batch with a new prompt changes nothing."""
        most = max(map(len, self._models_asked.values()), default=0)
        common = (wording for wording, models in self._models_asked.items() if 2 * len(models) > most)
        return tuple(sorted(common, key=lambda wording: wording.id))


def _clean_wording(sample: Sample) -> Wording | None:
    if not sample.prompt or len(sample.prompt) > LONGEST_CLEAN_PROMPT:
        return None
    if sample.system_prompt or sample.user_prefix or sample.base_prompt not in (None, "", sample.prompt):
        return None
    if sample.expected_count is None or sample.expected_count < COUNTS.start:
        return None
    return wording_of(sample.prompt, sample.expected_count)
