"""From the name that an API uses to the bank's id for that model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

_VENDOR = re.compile(r"^(?:.*/)?(?:[a-z]+\.)*(?=[a-z])|^.*/")  # openai/…, models/…, us.anthropic.…
_ROUTING = re.compile(r"(?::(?:free|nitro|floor)|-v\d+:\d+)$")  # OpenRouter's and Bedrock's suffixes.
_SEPARATORS = re.compile(r"[\s._@-]+")
_DATE = re.compile(r"-(?:latest|(?:20\d\d-?|\d\d)?(?:0[1-9]|1[0-2])-?(?:0[1-9]|[12]\d|3[01]))$")


class Resolution(msgspec.Struct, frozen=True):
    """``model`` is None unless exactly one model fits. ``candidates`` are those that might be meant."""

    model: str | None
    candidates: tuple[str, ...] = ()

    @property
    def is_ambiguous(self) -> bool:
        return len(self.candidates) > 1


class ModelNames:
    def __init__(self, aliases: Mapping[str, Iterable[str]]) -> None:
        """``aliases`` maps every bank id to the API names that the bank has recorded for it."""
        self._by_id: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_undated: dict[str, set[str]] = defaultdict(set)

        for model, names in aliases.items():
            self._by_id[_spelling(model)].add(model)
            for name in map(_plain, (model, *names)):
                self._by_name[name].add(model)
                self._by_undated[_undated(name)].add(model)

    def resolve(self, api_name: str) -> Resolution:
        """An API name can outlive a model, so it is ambiguous even if it is also the older model's id."""
        name = _plain(api_name)
        if models := self._by_name.get(name):
            return _only(models)

        relatives = self._by_undated.get(_undated(name), set())
        if _undated(name) in self._by_name:
            return _only(relatives | self._by_name[_undated(name)])

        # The bank knows only snapshots of other dates, which may well be other models.
        return Resolution(None, tuple(sorted(relatives)))

    def resolve_expected(self, name: str) -> Resolution:
        """For a name given as ``expect``, where a bank id means that very model."""
        models = self._by_id.get(_spelling(name))
        if not models:
            return self.resolve(name)
        return _only({name} if name in models else models)


def _only(models: set[str]) -> Resolution:
    candidates = tuple(sorted(models))
    return Resolution(candidates[0] if len(candidates) == 1 else None, candidates)


def _spelling(name: str) -> str:
    return _SEPARATORS.sub("-", name.strip().lower())


def _plain(name: str) -> str:
    return _spelling(_ROUTING.sub("", _VENDOR.sub("", name.strip().lower())))


def _undated(name: str) -> str:
    return _DATE.sub("", name)
