"""What a reply has said so far. Probes, forwarded replies and blind tests are all gathered in this."""

from collections.abc import Hashable
from itertools import pairwise

import msgspec
from msgspec import Raw

from servedby.dialects.base import Api, Finish, read_finish
from servedby.dialects.decoding import text_or_none
from servedby.dialects.shape import Shape
from servedby.dialects.turn import Reasoning, Role, SealKind, ToolCall, Turn
from servedby.dialects.usage import NO_USAGE, Usage

# A piece of text this long does not start with the previous piece by chance.
SHORTEST_REPEAT = 32


class _Call(msgspec.Struct, gc=False):
    head: ToolCall  # Its arguments count only if no pieces follow.
    pieces: list[str]


class _Thinking(msgspec.Struct, gc=False):
    pieces: list[str]
    seal: str = ""
    kind: SealKind | None = None


class Reply(msgspec.Struct, eq=False):
    """A dialect writes to it, event by event. Text is kept in pieces, and joined when it is asked for."""

    api: Api  # The dialect that it came in.
    is_stream: bool = False
    is_foreign: bool = False  # The SDK of the request's dialect could not read it.
    is_malformed: bool = False  # It, or one of its events, is not JSON of this dialect.
    lacks_answer: bool = False  # It is whole, and has no field for an answer.
    is_opaque: bool = False  # It holds output that we can't count, such as media or a server's tools.
    is_commentary: bool = False  # The text that comes now is the model's commentary, not its answer.
    has_ended: bool = False  # Nothing follows, not even usage.

    id: str | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    host: str | None = None  # The one that a router says it has chosen.
    service_tier: str | None = None
    usage: Usage = NO_USAGE
    finish: Finish | None = None
    finish_reason: str = ""  # The upstream's own word, in lower case.
    error: str | None = None
    stray_signature: str = ""  # The first value, in any field, that starts as Claude's signatures do.

    pieces: list[str] = []  # Of the answer, as they came.
    text_size: int = 0
    other_size: int = 0  # Characters of reasoning, tool calls, commentary and refusals.

    _commentary: list[str] = []
    _refusal: list[str] = []
    _calls: list[_Call] = []
    _open_calls: dict[Hashable, _Call] = {}
    _thinking: list[_Thinking] = []
    _usage_fields: tuple[str, ...] = ()
    _size_at_usage: int = -1
    _first_size: int = 0
    _may_be_cumulative: bool = True

    def __repr__(self) -> str:
        return "<a reply>"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def commentary(self) -> str:
        return "".join(self._commentary)

    @property
    def refusal(self) -> str:
        return "".join(self._refusal)

    @property
    def calls(self) -> list[ToolCall]:
        """The calls that the app is to run. The server's own are not among them."""
        return [
            msgspec.structs.replace(call.head, arguments="".join(call.pieces) or call.head.arguments)
            for call in self._calls
        ]

    @property
    def reasoning(self) -> list[Reasoning]:
        return [Reasoning("".join(each.pieces), each.seal, each.kind) for each in self._thinking]

    @property
    def has_commentary(self) -> bool:
        return bool(self._commentary)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def has_seal(self) -> bool:
        return any(block.seal for block in self._thinking[-2:])  # Only a seal or a new block ends a block.

    @property
    def is_thinking(self) -> bool:
        """Whether words of reasoning have come that no seal has ended yet."""
        return bool(self._thinking and self._thinking[-1].pieces and not self._thinking[-1].seal)

    @property
    def output_size(self) -> int:
        return self.text_size + self.other_size

    @property
    def is_finished(self) -> bool:
        """Whether the model ended its answer. Some servers give no reason, and end with the usage alone."""
        if self.finish is not None:
            return self.finish is not Finish.LENGTH
        return self.has_ended or (self.text_size > 0 and self._size_at_usage == self.output_size)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.api, self.is_stream, self.id or "", self._usage_fields)

    def as_turn(self) -> Turn:
        texts = [text for text in (self.commentary, self.text, self.refusal) if text]
        return Turn(Role.ASSISTANT, texts=texts, calls=self.calls, reasoning=self.reasoning)

    def add_text(self, piece: str) -> None:
        if self.is_commentary:
            self._commentary.append(piece)
            self.other_size += len(piece)
            return

        if len(piece) > SHORTEST_REPEAT and self._repeats_all(piece):
            self.pieces, self.text_size = [], 0
        self.pieces.append(piece)
        self.text_size += len(piece)

    def add_refusal(self, piece: str) -> None:
        self._refusal.append(piece)
        self.other_size += len(piece)
        self.finish = Finish.REFUSAL

    def begin_call(self, call: ToolCall, key: Hashable = None) -> None:
        """Later events of a stream refer to this call by ``key``."""
        self._open_calls[key] = _Call(call, [])
        self._calls.append(self._open_calls[key])
        self.other_size += len(call.name) + len(call.arguments)

    def open_call(self, key: Hashable) -> ToolCall | None:
        return call.head if (call := self._open_calls.get(key)) else None

    def amend_call(self, call: ToolCall, key: Hashable) -> None:
        self._open_calls[key].head = call

    def add_arguments(self, piece: str, key: Hashable) -> None:
        self.other_size += len(piece)
        if call := self._open_calls.get(key):
            call.pieces.append(piece)

    def begin_thinking(self, kind: SealKind | None = None) -> None:
        self._thinking.append(_Thinking([], kind=kind))

    def add_thinking(self, piece: str) -> None:
        self._open_thinking().pieces.append(piece)
        self.other_size += len(piece)

    def seal_thinking(self, kind: SealKind, seal: str | None, text: str | None = None) -> None:
        """End the open block with its seal, if any. ``text`` may continue the block, or repeat it whole."""
        if seal and self._thinking and self._thinking[-1].seal == seal:
            return  # Gateways pass one seal on in several fields.

        block = self._open_thinking()
        if text:
            self.add_thinking(text.removeprefix("".join(block.pieces)) if seal else text)
        block.kind, block.seal = kind, seal or ""

    def note_names(self, reply_id: Raw, model: Raw) -> None:
        self.id = self.id or text_or_none(reply_id)
        self.model = text_or_none(model) or self.model

    def note_usage(self, usage: Usage | None, fields: tuple[str, ...]) -> None:
        """Call it before adding the output of the same event."""
        if usage is not None:
            self.usage = usage if self.usage is NO_USAGE else self.usage.merge(usage)
            self._size_at_usage = self.output_size
        # Messages repeats only some of the fields at the end of a stream.
        if len(fields) > len(self._usage_fields):
            self._usage_fields = fields

    def note_finish(self, reason: str | None) -> None:
        # A refusal in Chat Completions goes on to end with `stop`.
        if reason and self.finish is not Finish.REFUSAL:
            self.finish, self.finish_reason = read_finish(reason), reason.lower()

    def note_error(self, words: str | None) -> None:
        self.error = self.error or words

    def _open_thinking(self) -> _Thinking:
        if not self._thinking or self._thinking[-1].seal:
            self.begin_thinking()
        return self._thinking[-1]

    def _repeats_all(self, piece: str) -> bool:
        """Some servers send all the text so far in each event, or once more in the last."""
        self._first_size = self._first_size or len(self.pieces[0] if self.pieces else piece)
        if len(piece) <= self._first_size:
            return False
        self._may_be_cumulative = self._may_be_cumulative and all(
            later.startswith(earlier) for earlier, later in pairwise([*self.pieces, piece])
        )
        return self._may_be_cumulative or (len(piece) == self.text_size and piece == self.text)
