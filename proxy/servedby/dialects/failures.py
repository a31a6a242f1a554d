"""Errors as providers write them."""

import msgspec

from servedby.dialects.base import UNREADABLE
from servedby.dialects.decoding import ABSENT, is_set, text_or_none

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 504: "timeout_error", 529: "overloaded_error"}

NO_MESSAGE = "an error with no message"


class _Error(msgspec.Struct, gc=False):
    message: msgspec.Raw = ABSENT
    code: msgspec.Raw = ABSENT
    type: msgspec.Raw = ABSENT


_decode = msgspec.json.Decoder(_Error).decode


def read_error(field: msgspec.Raw) -> str | None:
    """The words of an ``error`` field, which is an object in the SDKs and a bare string at some relays."""
    if not is_set(field):
        return None
    try:
        error = _decode(field)
    except UNREADABLE:
        error = _Error(message=field)
    return next(filter(None, map(text_or_none, (error.message, error.code, error.type))), NO_MESSAGE)


def openai_error_body(status: int, code: str, message: str) -> bytes:
    kind = _OPENAI_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})


def anthropic_error_body(status: int, code: str, message: str) -> bytes:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message, "code": code}})
