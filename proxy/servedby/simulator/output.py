"""What a simulated model has written, and the flaws that a host can add to it."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from servedby.simulator.question import compact
from servedby.simulator.switches import Flaw

ADVERT = "\n\nServed by Example Relay. Get 20% off at https://relay.example/offer"
ENDLESS_TOKENS = 2000
LOST_EVERY = 50

# Not a multiple of a number's width, so that pieces end inside numbers, as tokens do.
PIECE_CHARACTERS = 23


class Call(msgspec.Struct, frozen=True):
    name: str
    arguments: str  # JSON, unless the tool takes free text.
    namespace: str = ""
    is_free_text: bool = False

    @property
    def parsed(self) -> object:
        """The arguments as they are, if they are not JSON."""
        try:
            return msgspec.json.decode(self.arguments)
        except msgspec.DecodeError:
            return self.arguments


class Output(msgspec.Struct, frozen=True, kw_only=True):
    text: str = ""
    calls: tuple[Call, ...] = ()

    reasoning: str = ""  # The part that is shown.
    reasoning_tokens: int = 0
    seal: str = ""
    is_claude: bool = False  # Then its seal is a signature, which gateways pass on in a thinking block.

    is_refusal: bool = False
    is_at_limit: bool = False
    is_replayed: bool = False
    is_doubled: bool = False

    @property
    def has_thought(self) -> bool:
        return bool(self.reasoning or self.seal or (self.is_claude and self.reasoning_tokens))

    @property
    def delivered_text(self) -> str:
        return "".join(piece * 2 for piece in pieces(self.text)) if self.is_doubled else self.text


def pieces(text: str) -> list[str]:
    return [text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS)]


def altered(text: str, flaws: Iterable[Flaw]) -> str:
    """A text after the flaws that change what it says."""
    if Flaw.LOST_CHARACTERS in flaws:
        text = "".join(each for place, each in enumerate(text, 1) if each.isascii() and place % LOST_EVERY)
    return text + ADVERT if text and Flaw.ADVERT in flaws else text


def with_flaw(reply: Output, flaw: Flaw) -> Output:
    match flaw:
        case Flaw.EMPTY:
            return Output()
        case Flaw.ONLY_REASONING:
            return replace(reply, text="", calls=(), reasoning=reply.text or "I should call a tool.")
        case Flaw.TOKENIZER_MARKS:
            return replace(reply, text=reply.text.replace(" ", "Ġ").replace("\n", "Ċ"))
        case Flaw.DOUBLED_CHUNKS:
            return replace(reply, is_doubled=True)
        case Flaw.ENDLESS_TOKEN:
            return replace(reply, text=reply.text + " the" * ENDLESS_TOKENS, calls=())
    return _with_flawed_call(reply, reply.calls[0], flaw) if reply.calls else reply


def _with_flawed_call(reply: Output, call: Call, flaw: Flaw) -> Output:
    match flaw:
        case Flaw.CALL_IN_TEXT:
            markup = f"<tool_call>\n{compact({'name': call.name, 'arguments': call.parsed})}\n</tool_call>"
            return replace(reply, text=f"{reply.text}\n{markup}", calls=())
        case Flaw.EXTRA_CALL:
            return replace(reply, calls=(*reply.calls, call))
        case Flaw.CUT_ARGUMENTS:
            call = replace(call, arguments=call.arguments[: len(call.arguments) * 2 // 3])
        case Flaw.UNKNOWN_TOOL:
            call = replace(call, name=f"{call.name}_v2")
        case Flaw.WRONG_ARGUMENTS:
            call = replace(call, arguments='{"unknown": true}')
    return replace(reply, calls=(call, *reply.calls[1:]))
