"""Errors as providers write them."""

import msgspec

from servedby.dialects.base import text_or_none

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 504: "timeout_error", 529: "overloaded_error"}


def describe_error(error: object) -> str:
    """The words of an ``error`` field, which is an object in the SDKs and a bare string at some relays."""
    fields = [error.get(key) for key in ("message", "code", "type")] if isinstance(error, dict) else [error]
    return next(filter(None, map(text_or_none, fields)), "an error with no message")


def openai_error_body(status: int, code: str, message: str) -> bytes:
    kind = _OPENAI_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})


def anthropic_error_body(status: int, code: str, message: str) -> bytes:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message, "code": code}})
