"""The one type for anything that needs a person: a detector's finding, or a fault of the audit itself."""

from enum import StrEnum

from msgspec import Struct


class Severity(StrEnum):
    PAGE = "page"
    TICKET = "ticket"


class Proof(Struct, frozen=True):
    """A small table of evidence for an alert. It holds counts, names and ids, and never an app's text."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str | int | float | None, ...], ...]

    def as_text(self) -> list[list[str]]:
        """The rows as people read them."""
        return [[_cell(value) for value in row] for row in self.rows]


def _cell(value: str | float | None) -> str:
    if isinstance(value, int | float):
        return f"{round(value, 4):,}"
    return "-" if value is None else value


class Alert(Struct, frozen=True):
    """A condition that stands until it is resolved or accepted. A target has at most one of a kind.

    It is stored, and served by the API. Its strings may quote a bank or an upstream: treat them as text.
    """

    kind: str
    severity: Severity
    since: float
    before: str = ""  # `before` and `after` are metric labels, so they must not change at every step.
    after: str = ""
    confidence: float | None = None
    summary: str = ""
    proof: Proof | None = None
