"""A kind of probe plans its request and reads its reply. The sender does the rest."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection

import msgspec

from servedby.dialects.base import Dialect, Json, RequestSettings
from servedby.dialects.request import request_body
from servedby.dialects.table import DIALECTS
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.numbers import Numbers
from servedby.probes.endpoint import Endpoint
from servedby.probes.result import ProbeFailure

LIMIT_FIELD = re.compile(r"max\w*tokens", re.IGNORECASE)


class ProbeRequest(msgspec.Struct, frozen=True):
    url: str
    headers: dict[str, str]  # With the key.
    body: Json
    optional_fields: tuple[str, ...]  # It can be sent again without those that the upstream rejects.

    def output_limit(self, dialect: Dialect) -> int | None:
        limits = [
            value for field, value in dialect.options(self.body).items() if LIMIT_FIELD.fullmatch(field)
        ]
        return max((limit for limit in limits if isinstance(limit, int)), default=None)

    def __repr__(self) -> str:
        return "<probe request>"


class ReplyText(msgspec.Struct, frozen=True):
    text: str
    is_finished: bool  # The model ended it.
    has_reasoned: bool  # Reasoning came in a field of its own, so the text holds none.
    is_private: bool = False  # It may quote an app's prompt, so none of its words may be kept.
    request: str = ""  # The body that a private reply may quote.


class ProbeAnswer(msgspec.Struct, frozen=True, kw_only=True):
    text: str = ""  # What to keep of the reply.
    numbers: Numbers = ()
    recalled: tuple[bool, ...] = ()
    is_whole: bool = False  # It counts even if the model had not finished.
    failure: ProbeFailure | None = None


class ProbeKind(ABC):
    """An instance is one probe. It does no I/O, and knows nothing of deadlines, retries or costs."""

    is_private = False  # If its request holds an app's words, no text or error of its reply is kept.
    needs_text = True  # It fails if its reply is damaged.
    may_be_silent = False  # An honest model may answer it with nothing, as it may after a tool result.

    def __init__(self, challenge: Challenge) -> None:
        self.challenge = challenge  # It is stored with the result.

    @property
    def prompt(self) -> str:
        return self.challenge.prompt

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        """``without`` are the optional fields and headers that the upstream has rejected."""
        dialect = DIALECTS[settings.api]
        url = dialect.url(endpoint.url, settings)
        headers = endpoint.request_headers(settings)
        allowed = {name: value for name, value in headers.items() if name not in without}
        return ProbeRequest(
            url, allowed, request_body(settings, self.prompt, without), dialect.optional_fields
        )

    def receive(self, data: bytes) -> None:
        """Take the next bytes of a successful reply, as they came. Most kinds need only its text."""
        return

    def progress(self, text: str) -> int:
        """Roughly how far the answer has come, for a progress bar."""
        return 0

    def runs_on(self, reply: ReplyText) -> bool:
        """Whether the rest of a stream is not worth its cost."""
        return False

    @abstractmethod
    def read(self, reply: ReplyText) -> ProbeAnswer: ...
