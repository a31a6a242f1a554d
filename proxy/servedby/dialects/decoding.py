"""Decoding someone else's JSON: junk in one field spoils no other, and no document holds the loop for long.

Skipping JSON is quick and building it is slow. So a field whose type we can't trust is declared ``Raw`` and
read as the type that it should have, and a document with very many objects is not decoded at all.
"""

import msgspec
from msgspec import Raw

from servedby.dialects.base import UNREADABLE

# A few milliseconds' work. An honest reply comes near it only with megabytes of log probabilities.
MOST_OBJECTS = 50_000

# Decoding and walking this many values takes some tens of milliseconds.
MOST_VALUES = 128_000

ABSENT = Raw()

_NOTHING = (b"null", b"false", b"0", b'""', b"{}", b"[]")
_LONGEST_NOTHING = max(map(len, _NOTHING))

_STARTS_NO_VALUE = bytes(set(range(256)) - set(b",[{"))

_decode_text = msgspec.json.Decoder(str | None).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# Several times the largest real `usage`.
_LONGEST_LISTED_OBJECT = 8192


def count_objects(data: bytes | bytearray) -> int:
    """An upper bound, since braces in text count too."""
    return data.count(b"{")


def is_crowded(data: bytes | bytearray) -> bool:
    """Whoever reads an upstream's bytes asks this before handing them to a dialect."""
    return len(data) > MOST_OBJECTS and count_objects(data) > MOST_OBJECTS


def has_more_values(data: bytes, most: int = MOST_VALUES) -> bool:
    """Ask before decoding a document whole. Commas and brackets in text count too."""
    return len(data) > len(b"[]") * most and len(data.translate(None, _STARTS_NO_VALUE)) > most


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
