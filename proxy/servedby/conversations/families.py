"""How each family of models counts tokens, as far as that is known. The model's name gives the family.

The figures are bounds on what honest hosts have reported. A name of no known family gets generous ones.
"""

import functools
import re

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.counting import OLDER_VOCABULARY, YARDSTICK

# Where the tokenizer is known, the only doubt is at the edges of the pieces that we count one by one.
EXACT_LEAST, EXACT_MOST = 0.98, 1.01

# Every provider takes at least this for a picture, except that some count a small one by its area.
LEAST_IMAGE_TOKENS = 45


class Family(Struct, frozen=True):
    vocabulary: str | None = None  # Its public tokenizer, if it has one.

    # Its tokens for each one that we count, on English and on code.
    least: float = 0.85
    most: float = 1.8
    usual: float = 1.05  # For estimates.

    # The most tokens that a host adds to the text,
    template: int = 250  # for each request: special tokens, and a default system prompt;
    tool_prompt: int = 700  # for a request that offers any tool or schema;
    turn: int = 12  # for each turn or tool result;
    call: int = 50  # for each call of a tool,
    argument: int = 8  # and for each of its arguments, unless it writes them as JSON;
    end: int = 12  # and for each reply.
    before_call: int = 250  # Servers of open models drop what the model wrote before it called a tool.

    image: int = LEAST_IMAGE_TOKENS  # The least for a large picture, at the lowest detail.

    may_reason: bool = True
    counts_reasoning: bool = True  # The vendor reports it apart, so that a gateway need not guess.
    reasoning_step: int = 0  # Reasoning is rounded down to a multiple of this. The rest counts as the answer.
    # A seal takes at least `seal_base` characters, and `seal_rate` more for each token. 0: not known.
    seal_base: int = 0
    seal_rate: float = 0.0
    seals_its_text: bool = False  # The seal holds the text that is shown, or a longer one.

    caches_by_itself: bool = True  # If not, it caches only what a request marks.
    shortest_cached: int = 4096
    usual_misses: float = 0.0  # The share of repeated prefixes that the vendor's own cache may miss.

    @property
    def is_exact(self) -> bool:
        return self.most == EXACT_MOST

    @property
    def most_for_tools(self) -> float:
        """For each token of their JSON. OpenAI writes them more briefly, and some templates indent them."""
        return 1.0 if self.vocabulary else max(self.most, 1.8)


_OPENAI = Family(
    YARDSTICK,
    EXACT_LEAST,
    EXACT_MOST,
    usual=1.0,
    template=8,
    tool_prompt=260,
    turn=10,
    image=70,
    call=15,
    end=10,
    before_call=0,
    seal_base=850,
    seal_rate=4.0,
    shortest_cached=1024,
)
_CLAUDE = Family(
    usual=1.45,
    template=40,
    tool_prompt=750,
    before_call=0,
    counts_reasoning=False,
    call=40,
    argument=20,
    image=500,
    seals_its_text=True,
    caches_by_itself=False,
)

# The first pattern that is found in the name applies.
_FAMILIES = {
    "gpt-oss": Family(YARDSTICK, EXACT_LEAST, EXACT_MOST, usual=1.0, template=100, end=48),
    r"gpt-5(?!\.[2-9])|(?:^|/|openai[.-])o[1-9]\b": replace(_OPENAI, end=12, reasoning_step=64),
    "gpt-[5-9]|codex": _OPENAI,
    r"gpt-4(?:o|[.-]?[15](?!\d))": replace(_OPENAI, end=4, may_reason=False),
    "gpt-[34]": replace(_OPENAI, vocabulary=OLDER_VOCABULARY, end=4, may_reason=False),
    # Claude has had a tokenizer that makes more tokens since version 4.7.
    r"claude\D*(?:3|4(?![.-][7-9](?!\d)))": replace(_CLAUDE, most=1.5, usual=1.2),
    "claude": _CLAUDE,
    "gemini": Family(
        most=1.45,
        template=8,
        tool_prompt=50,
        call=20,
        argument=4,
        image=64,
        end=4,
        before_call=0,
        seal_base=50,
        seal_rate=3.2,
        usual_misses=0.5,  # Google promises no hits from its implicit cache.
    ),
    "grok": Family(template=1300, seal_rate=3.5),
    "r1|nemotron|magistral": Family(),  # These reason, whichever model they were made from.
    "llama|[sx]tral": Family(may_reason=False),
}


@functools.lru_cache(maxsize=256)
def family_of(model: str, *, has_own_tokenizer: bool = False) -> Family:
    name = model.lower()
    family = next((each for pattern, each in _FAMILIES.items() if re.search(pattern, name)), Family())
    return replace(family, least=EXACT_LEAST, most=EXACT_MOST, usual=1.0) if has_own_tokenizer else family
