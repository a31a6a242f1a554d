"""From the name that an API uses to the bank's id for that model."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from servedby.dialects.model_names import LONGEST_NAME, ModelName

# The published bank has previews under these names, and their vendor serves later models under them.
REUSED_NAMES = frozenset(map(ModelName.parse, ("deepseek-v4-pro", "deepseek-v4-flash")))

MOST_HINTS = 3


class Resolution(msgspec.Struct, frozen=True):
    """``model`` is None unless exactly one model fits."""

    model: str | None
    candidates: tuple[str, ...] = ()  # The models that the name might mean.
    similar: tuple[str, ...] = ()  # Where there is no candidate: the ids that are spelled most like it.

    @property
    def is_ambiguous(self) -> bool:
        return len(self.candidates) > 1

    @property
    def hint(self) -> str:
        """What to tell the operator about a name that did not resolve. It may be empty."""
        if self.candidates:
            return f"it may be {' or '.join(self.candidates)}"
        return f"similar names in the bank: {', '.join(self.similar)}" if self.similar else ""


class ModelNames:
    def __init__(self, aliases: Mapping[str, Iterable[str]]) -> None:
        """``aliases`` maps every bank id to the API names that the bank has recorded for it."""
        self._by_id: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[ModelName, set[str]] = defaultdict(set)
        self._by_undated: dict[ModelName, set[str]] = defaultdict(set)

        for model, names in aliases.items():
            self._by_id[_spelling(model)].add(model)
            for name in map(ModelName.parse, (model, *names)):
                self._by_name[name].add(model)
                self._by_undated[replace(name, date="")].add(model)

    def resolve(self, api_name: str) -> Resolution:
        """The bank's model for the name in a request.

        An API name can outlive a model, so it is ambiguous even if it is also the older model's id.
        """
        name = ModelName.parse(api_name)
        if replace(name, date="") not in self._by_undated:  # The bank may list a mode as a model.
            name = replace(name, mode="")
        if name.date and name in self._by_name:
            return _only(self._by_name[name])

        undated = replace(name, date="")
        models = self._by_undated.get(undated)
        if not models:
            return Resolution(None, similar=self._similar(api_name))
        if undated in self._by_name and undated not in REUSED_NAMES:
            return _only(models)

        # The bank knows only snapshots of other dates, which may well be other models.
        return Resolution(None, tuple(sorted(models)))

    def resolve_expected(self, name: str) -> Resolution:
        """For a name given as ``expect``, where a bank id means that very model."""
        models = self._by_id.get(_spelling(name))
        if not models:
            return self.resolve(name)
        return _only({name} if name in models else models)

    def _similar(self, api_name: str) -> tuple[str, ...]:
        spelled = _spelling(api_name[:LONGEST_NAME].rpartition("/")[2])
        nearest = difflib.get_close_matches(spelled, self._by_id, MOST_HINTS)
        return tuple(min(self._by_id[each]) for each in nearest)


def are_releases(one: str, other: str) -> bool:
    """Whether two bank ids name one model, and differ only in the date of its release."""
    first, second = ModelName.parse(one), ModelName.parse(other)
    return replace(first, date="") == replace(second, date="")


def _only(models: set[str]) -> Resolution:
    candidates = tuple(sorted(models))
    return Resolution(candidates[0] if len(candidates) == 1 else None, candidates)


def _spelling(name: str) -> str:
    return re.sub(r"[\s._@-]+", "-", name.strip().lower())
