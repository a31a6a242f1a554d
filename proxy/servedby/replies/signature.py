"""Reads the signatures of Claude's thinking blocks.

Their form is undocumented and changes, so what does not parse is no evidence. A signature holds the app's
reasoning, and can hold its account. Nothing but the model's name leaves this module.
"""

import base64
import re
import threading
from collections import OrderedDict

from servedby.dialects.reply import Reply
from servedby.dialects.turn import Reasoning, SealKind
from servedby.replies.result import Seal

_NAME_PATH = (2, 1, 6)  # The numbers of the nested protobuf fields that lead to the name.
# The name stands near the start, and the rest can be very long.
_BASE64 = re.compile(r"(?<![\w+/-])[\w+/-]{20,1024}", re.ASCII)
_WRAPPING_CHARACTERS = 65_536
_FIXED_SIZES = {1: 8, 5: 4}  # In bytes, by protobuf's wire type.
_VARINT, _BYTES = 0, 2

# Only a name with a version counts. The field may one day hold something else, such as a code name.
_MODEL_NAME = re.compile(rb"claude-(?=[a-z-]*[0-9])[a-z0-9.@:\[\]-]{1,60}")

REMEMBERED_SIGNATURES = 10_000


class _Uses:
    """What each recent signature has signed. It keeps only hashes, and only in this process's memory."""

    def __init__(self) -> None:
        self._signed: OrderedDict[int, int] = OrderedDict()
        self._lock = threading.Lock()

    def is_reuse(self, signature: str, thinking: object) -> bool:
        key, signed = hash(signature), hash(thinking)
        with self._lock:
            earlier = self._signed.pop(key, signed)
            # After one reuse, it counts as reused whatever it signs. No hash is -1.
            self._signed[key] = signed if earlier == signed else -1
            if len(self._signed) > REMEMBERED_SIGNATURES:
                self._signed.popitem(last=False)
        return earlier != signed


_uses = _Uses()


def model_named_by(signature: str) -> str:
    """Empty if the signature names none, or does not parse."""
    name = _whole_field(signature, _NAME_PATH)
    return name.decode() if _MODEL_NAME.fullmatch(name) else ""


def read_seals(reply: Reply, blocks: list[Reasoning], *, is_complete: bool) -> tuple[Seal | None, str]:
    """How the reply's thinking is signed, and the model that its last signature names."""
    if (stray := reply.stray_signature) and not reply.has_seal and _is_claudes(stray, reply):
        blocks = [Reasoning("".join(each.text for each in blocks), stray, SealKind.SIGNATURE)]

    # A gateway that speaks OpenAI's or Google's API passes the signature on in that API's own field.
    names = [model_named_by(block.seal) if block.kind is not SealKind.REDACTED else "" for block in blocks]
    signed = [
        block
        for block, name in zip(blocks, names, strict=True)
        if name or (block.seal and block.kind is SealKind.SIGNATURE)
    ]
    if not signed:
        # A reply that was cut short can end before its signature.
        is_missing = is_complete and any(block.kind is SealKind.SIGNATURE for block in blocks)
        return Seal.MISSING if is_missing else None, ""

    reuses = [_is_reuse(block, reply) for block in signed]
    return Seal.REPEATED if any(reuses) else Seal.SIGNED, next(filter(None, reversed(names)), "")


def _is_claudes(stray: str, reply: Reply) -> bool:
    """Whether it has Anthropic's form, and is not one that the model has only copied from a file."""
    return _has_anthropics_form(stray) and not any(stray in each for each in _answer_of(reply))


def _is_reuse(block: Reasoning, reply: Reply) -> bool:
    if block.text:
        return _uses.is_reuse(block.seal, block.text)
    # Where the thinking is hidden, the answer stands for it. That holds only for a seal in Anthropic's form.
    return _has_anthropics_form(block.seal) and _uses.is_reuse(block.seal, _answer_of(reply))


def _answer_of(reply: Reply) -> tuple[str, ...]:
    return reply.text, *(call.arguments for call in reply.calls)


def _has_anthropics_form(signature: str) -> bool:
    """Whether it has the header that holds a name, even if that names no model."""
    return bool(_whole_field(signature, _NAME_PATH[:-1]))


def _whole_field(signature: str, path: tuple[int, ...]) -> bytes:
    """Empty unless the signature's start holds all of this field."""
    try:
        data = _decoded(signature)
        if data.startswith(b"E"):  # Gemini's field holds bytes, so a gateway encodes a signature once more.
            data = _decoded(data.decode())
        for number in path:
            data, length = _field(data, number)
    except (ValueError, LookupError):
        return b""
    return data if len(data) == length else b""


def _decoded(signature: str) -> bytes:
    """The start of its base64. Some gateways put a label before that, or wrap it in JSON."""
    found = _BASE64.search(signature, 0, _WRAPPING_CHARACTERS)
    head = found[0] if found else ""
    return base64.b64decode(head + "=" * (-len(head) % 4), altchars=b"-_")


def _field(message: bytes, wanted: int) -> tuple[bytes, int]:
    """As much of a field's bytes as the message holds, and their full length. Raises LookupError."""
    at = 0
    while True:
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(message, at)
        elif wire_type == _BYTES:
            length, at = _varint(message, at)
            if number == wanted:
                return message[at : at + length], length
            at += length
        else:
            at += _FIXED_SIZES[wire_type]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        shift, at = shift + 7, at + 1
    return value | data[at] << shift, at + 1
