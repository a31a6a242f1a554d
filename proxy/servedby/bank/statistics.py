"""Reading ``unified_bank.json``, the statistics that the ModelTrace score needs."""

from typing import Any

import msgspec

from servedby.errors import UserError
from servedby.files import decode_json, decode_text
from servedby.fingerprint.modeltrace import ModelTraceBank

SCHEMA = "robust-number-fingerprint-bank"


class _Header(msgspec.Struct):
    schema: Any = None


def check_schema(text: str, name: str) -> None:
    schema = decode_json(text, _Header, f"{name}: not a bank").schema
    if schema is None:
        raise UserError(f"{name}: not a bank: it has neither reference batches nor the schema {SCHEMA}")
    if schema != SCHEMA:
        raise UserError(f"{name}: its schema is {schema!r:.80}, and servedby reads only {SCHEMA}")


def read_statistics(data: bytes, name: str) -> ModelTraceBank:
    text = decode_text(data, name)
    check_schema(text, name)
    return decode_json(text, ModelTraceBank, f"{name}: damaged")
