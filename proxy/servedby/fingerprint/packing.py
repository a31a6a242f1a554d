"""Answers at nine bits a number, for state that is written to the database every round."""

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.numbers import Numbers

Packed = bytes

# An operator's own challenge may ask for far more numbers than habits need to show.
LONGEST = 400


def pack(numbers: Numbers) -> Packed:
    """Every number's low byte, then the ninth bits."""
    values = np.array(numbers[:LONGEST], dtype=np.uint16)
    return values.astype(np.uint8).tobytes() + np.packbits(values > 0xFF).tobytes()


def unpack_array(packed: Packed) -> NDArray[np.int64]:
    raw = np.frombuffer(packed, dtype=np.uint8)
    count = len(raw) * 8 // 9
    return raw[:count] + (np.unpackbits(raw[count:], count=count).astype(np.int64) << 8)


def unpack(packed: Packed) -> Numbers:
    return tuple(unpack_array(packed).tolist())
