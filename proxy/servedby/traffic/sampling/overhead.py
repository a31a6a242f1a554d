"""The most tokens that providers bill for beside the text itself, by the family that the model's name gives.

These are upper bounds. A name of no known family gets generous ones.
"""

import re

import msgspec
from msgspec.structs import replace


class Overhead(msgspec.Struct, frozen=True):
    # Input.
    template: int = 80  # Special tokens, and a default system prompt.
    part: int = 8  # For each message or block.
    call: int = 30  # For each call of a tool, and as much in the output.
    tool_prompt: int = 300  # Instructions that come with any tools or schema.
    schema: float = 1.0  # The share of a schema's upper bound, where its JSON is rewritten more briefly.

    # Output.
    end: int = 12
    before_call: int = 250  # Servers of open models drop what the model wrote before it called a tool.
    may_reason: bool = True
    shows_summary: bool = False  # Of its reasoning. Gateways count that, and leave the rest unexplained.


_OPENAI = Overhead(template=8, part=4, call=12, tool_prompt=16, schema=0.35, end=4, before_call=0)
_MISTRAL = Overhead(template=12, part=2, call=8, tool_prompt=8, schema=0.7, end=4, before_call=0)

# The first pattern that is found in the name applies.
_FAMILIES = {
    "gpt-oss": Overhead(template=100, tool_prompt=60, end=48),
    # These round the reasoning down to a multiple of 64, and leave the rest in the answer's count.
    r"gpt-5(?!\.[2-9])|(?:^|[/.-])o\d": replace(_OPENAI, tool_prompt=100, call=16, end=80),
    "gpt-[5-9]|codex": replace(_OPENAI, tool_prompt=100, call=16, end=8),
    "gpt-": replace(_OPENAI, may_reason=False),
    "gemini": Overhead(template=4, part=2, call=12, tool_prompt=16, schema=0.45, end=4, before_call=0),
    "claude": Overhead(template=40, part=4, call=50, tool_prompt=750, before_call=0, shows_summary=True),
    "grok": Overhead(template=1300),
    "minimax": Overhead(template=250),
    "r1|nemotron": Overhead(),  # These reason, whichever model they were made from.
    "llama": Overhead(tool_prompt=650, may_reason=False),
    "magistral": _MISTRAL,
    "[sx]tral": replace(_MISTRAL, may_reason=False),
}
_PATTERNS = [(re.compile(pattern), overhead) for pattern, overhead in _FAMILIES.items()]


def overhead_of(model: str) -> Overhead:
    name = model.lower()
    return next((overhead for pattern, overhead in _PATTERNS if pattern.search(name)), Overhead())
