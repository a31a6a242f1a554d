"""Shows twins as one model. No number of answers can part them, so a choice between them would be chance."""

from collections.abc import Callable, Collection, Iterable

import msgspec
from msgspec.structs import replace

from servedby.fingerprint.reading import merged
from servedby.fingerprint.scoring import Candidate
from servedby.store.journal import Point
from servedby.web.markup import or_twins


class Twins(msgspec.Struct, frozen=True):
    twins_of: Callable[[str], Collection[str]]
    expected: str | None

    def name(self, model: str) -> str:
        """A model and its twins get the same name, in which the expected model comes first."""
        first, *rest = sorted({model, *self.twins_of(model)}, key=lambda each: (each != self.expected, each))
        return f"{first} {or_twins(rest)}" if rest else first

    def ranking(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return merged(candidates, self.name)

    def point(self, point: Point) -> Point:
        return replace(
            point,
            prediction=point.prediction and self.name(point.prediction),
            attribution=point.attribution and self.name(point.attribution),
        )
