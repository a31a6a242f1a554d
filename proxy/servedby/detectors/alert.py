"""The one type for anything that needs a person: a detector's finding, or a fault of the audit itself."""

from enum import StrEnum

from msgspec import Struct


class Severity(StrEnum):
    PAGE = "page"
    TICKET = "ticket"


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
