"""Decoding someone else's JSON: junk in one field spoils no other, and no document holds the loop for long.

Skipping JSON is quick and building it is slow. So a field whose type we can't trust is declared ``Raw`` and
read as the type that it should have, and a document with very many objects is not decoded at all.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from servedby.dialects.base import UNREADABLE

# These take a few milliseconds. An honest reply has as many only with megabytes of log probabilities.
MOST_OBJECTS = 50_000

# Decoding and walking this many values takes some tens of milliseconds.
MOST_VALUES = 128_000

ABSENT = Raw()

T = TypeVar("T")

_NOTHING = (b"null", b"false", b"0", b'""', b"{}", b"[]")
_LONGEST_NOTHING = max(map(len, _NOTHING))

_STARTS_NO_VALUE = bytes(set(range(256)) - set(b",[{"))

_decode_text = msgspec.json.Decoder(str | None).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# The largest real `usage` is that of Codex's backend, which can have an entry for each turn.
_LONGEST_LISTED_OBJECT = 512 * 1024


def count_objects(data: bytes | bytearray) -> int:
    """An upper bound, since braces in text count too."""
    return data.count(b"{")


def is_crowded(data: bytes | bytearray) -> bool:
    """Whoever reads an upstream's bytes asks this before handing them to a dialect."""
    return len(data) > MOST_OBJECTS and count_objects(data) > MOST_OBJECTS


def has_more_values(data: bytes | Raw, most: int = MOST_VALUES) -> bool:
    """Ask before decoding a document whole. Commas and brackets in text count too."""
    return len(data) > len(b"[]") * most and len(bytes(data).translate(None, _STARTS_NO_VALUE)) > most


def decode_bounded(data: bytes | Raw) -> Any:
    """Decode a document of any form. Raises one of ``UNREADABLE``, also if it is too large."""
    if has_more_values(data):
        raise ValueError("too many values")
    return msgspec.json.decode(data)


def decoder_of(kind: type[T], default: T) -> Callable[[Raw], T]:
    """A function that decodes a field as this type, and gives ``default`` for an absent field or junk."""
    decode = msgspec.json.Decoder(kind, strict=False).decode

    def decode_field(field: Raw) -> T:
        try:
            return decode(field) if field else default
        except UNREADABLE:
            return default

    return decode_field


def is_set(field: Raw) -> bool:
    return len(field) > _LONGEST_NOTHING or (bool(field) and bytes(field) not in _NOTHING)


def fields_of(field: Raw | bytes) -> dict[str, Raw]:
    """The fields of a small object. Anything else has none."""
    try:
        return _decode_fields(field) if _LONGEST_NOTHING < len(field) <= _LONGEST_LISTED_OBJECT else {}
    except UNREADABLE:
        return {}


def text_or_none(field: Raw) -> str | None:
    try:
        return _decode_text(field) or None if field else None
    except UNREADABLE:
        return None


def text_of(field: Raw) -> str:
    """The text of a field that holds one, and otherwise the field's JSON as it was written."""
    try:
        return _decode_text(field) or "" if field else ""
    except UNREADABLE:
        return bytes(field).decode(errors="replace")


def as_text(value: Any) -> str:
    """A decoded text as it is, nothing for null, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else msgspec.json.encode(value).decode()


def dig(document: Any, *path: str | int) -> Any:
    """The value at a path in decoded JSON, or None."""
    try:
        for step in path:
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document
