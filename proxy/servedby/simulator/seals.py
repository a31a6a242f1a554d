"""Sealed reasoning with the size and the outward form of the real thing. It holds only its token count."""

import base64
from random import Random

from servedby.dialects.base import Api

# Characters of a seal: a fixed part, and so many for each token of reasoning.
_SIZES = {Api.RESPONSES: (850, 4.5), Api.GEMINI: (100, 3.6)}
_CLAUDE_SIZE = (100, 3.3)  # The median of recorded replies with long thinking, which run from 3 to 10.

_MARK = b"simulated"  # It ends a seal, with the count after it.
_COUNT_BYTES = 4
_ENDING_CHARACTERS = 24  # These hold the mark and the count, however the base64 is padded.


def seal(api: Api, tokens: int, rng: Random) -> str:
    """In the manner of the API's own vendor. It is empty where that API carries none for most models."""
    return base64.b64encode(_contents(tokens, _SIZES[api], rng)).decode() if api in _SIZES else ""


def signature(model: str, tokens: int, rng: Random) -> str:
    """In Anthropic's manner: a protobuf message, with the model's name (if any) in field 2 → 1 → 6."""
    header = _field(5, rng.randbytes(64)) + (_field(6, model.encode()) if model else b"")
    envelope = _field(1, header) + _field(5, _contents(tokens, _CLAUDE_SIZE, rng))
    return base64.b64encode(_field(2, envelope)).decode()


def sealed_tokens(sealed: str) -> int:
    """Zero for a seal that the simulator did not write."""
    try:
        _, mark, count = base64.b64decode(sealed[-_ENDING_CHARACTERS:]).rpartition(_MARK)
    except ValueError:
        return 0
    return int.from_bytes(count) if mark else 0


def _contents(tokens: int, size: tuple[int, float], rng: Random) -> bytes:
    ending = _MARK + tokens.to_bytes(_COUNT_BYTES)
    characters = size[0] + size[1] * tokens * rng.uniform(0.9, 1.1)
    return rng.randbytes(round(characters * 3 / 4) - len(ending)) + ending


def _field(number: int, value: bytes) -> bytes:
    head, length = [number << 3 | 2], len(value)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + value
