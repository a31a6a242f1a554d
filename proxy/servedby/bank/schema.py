"""Telling a bank of another kind, or another version, from a damaged one."""

from typing import Any

import msgspec

from servedby.errors import UserError
from servedby.files import decode_json


class _SchemaHeader(msgspec.Struct):
    schema: Any = None


def check_schema(text: str, expected: str, name: str) -> None:
    if not text.strip():
        raise UserError(f"{name}: the file is empty")

    schema = decode_json(text, _SchemaHeader, f"{name}: not a bank").schema
    if schema is None:
        raise UserError(f"{name}: not a bank: it names no schema, where {expected} is expected")
    if schema != expected:
        raise UserError(f"{name}: its schema is {schema!r:.80}, and servedby reads only {expected} here")
