"""How few and how many tokens a text could be under any current tokenizer, from its classes of bytes.

Tokenizers differ most on digits, capitals and scripts other than Latin, so each class has its own bounds.
"""

import string

import msgspec

# A longer text is judged by this many blocks, evenly spread.
_BLOCKS = 64
_BLOCK_BYTES = 256

_LOWER, _UPPER, _DIGIT, _SPACE, _SIGN, _CONTINUATION, _ALPHABET, _CJK, _OTHER_SCRIPT = b"aA0 .+234"
_MEMBERS = {
    _LOWER: string.ascii_lowercase.encode(),
    _UPPER: string.ascii_uppercase.encode(),
    _DIGIT: string.digits.encode(),
    _SPACE: b" ",
    _CONTINUATION: bytes(range(0x80, 0xC0)),
    # A character beyond ASCII, by its first byte in UTF-8.
    _ALPHABET: bytes(range(0xC0, 0xE0)),
    _CJK: bytes(range(0xE3, 0xEE)),
    _OTHER_SCRIPT: bytes((0xE0, 0xE1, *range(0xF0, 0x100))),
}
_CLASSES = bytes(
    next((name for name, members in _MEMBERS.items() if byte in members), _SIGN) for byte in range(256)
)

# The fewest and the most tokens for one byte. Prose runs from 2.8 to 5.4 bytes a token, which these enclose
# with 10 and 2.2. Runs of spaces and signs can be nearly free, and a rare script can take a token a byte.
_TOKENS = {
    _LOWER: (0.125, 0.5),
    _UPPER: (0.125, 1.0),
    _DIGIT: (0.25, 1.0),
    _SPACE: (0.0, 0.15),
    _SIGN: (0.0, 1.0),
    _CONTINUATION: (0.0, 0.5),
    _ALPHABET: (0.125, 0.5),
    _CJK: (0.3, 0.7),
    _OTHER_SCRIPT: (0.125, 2.0),
}

_SCRIPTS = {_ALPHABET: "alphabet", _CJK: "cjk", _OTHER_SCRIPT: "script"}
_STEPS = 8  # A kind of text is given by the share of each class, to the nearest eighth.
_ACCENTED_SHARE = 0.005  # English has fewer accents than this, and most other Latin text more.


class TextSize(msgspec.Struct, frozen=True):
    least: float
    most: float
    kind: str

    @classmethod
    def of(cls, text: str) -> "TextSize":
        whole = part = text.encode()
        if len(whole) > _BLOCKS * _BLOCK_BYTES:
            starts = (block * len(whole) // _BLOCKS for block in range(_BLOCKS))
            part = b"".join(whole[start : start + _BLOCK_BYTES] for start in starts)

        classes = part.translate(_CLASSES)
        counts = {name: classes.count(name) for name in _TOKENS}
        least = sum(counts[name] * low for name, (low, _) in _TOKENS.items())
        most = sum(counts[name] * high for name, (_, high) in _TOKENS.items())
        most += classes.count(b" 0")  # A space before a digit is a token of its own.

        scale = len(whole) / max(len(part), 1)
        return cls(least * scale, most * scale, _kind(counts, max(len(part), 1)))


def _kind(counts: dict[int, int], length: int) -> str:
    script = max(_SCRIPTS, key=counts.__getitem__)
    name = _SCRIPTS[script] if counts[script] > _ACCENTED_SHARE * length else "ascii"
    shares = (counts[_CONTINUATION], counts[_SIGN], counts[_DIGIT] + counts[_UPPER])
    return name + "".join(str(round(_STEPS * share / length)) for share in shares)
