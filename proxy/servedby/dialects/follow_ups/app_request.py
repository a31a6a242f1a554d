"""An app's request that has just succeeded, for a follow-up to send again. It is never stored or logged."""

import msgspec

from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage


class ReplyFacts(msgspec.Struct, frozen=True):
    """What a reply said of itself. This much may be stored."""

    usage: Usage = Usage()
    shape: Shape | None = None
    model: str | None = None


class AppRequest(msgspec.Struct, frozen=True, eq=False):
    api: Api
    path: str  # With its query, as the upstream got it.
    headers: tuple[tuple[str, str], ...]
    body: bytes  # Inflated.
    reply: ReplyFacts
    ended_at: float  # On the monotonic clock.
    hold: object  # Its part of the data plane's memory, which is given back when this is dropped.

    def __repr__(self) -> str:
        return "<an app's request>"
