"""What the checks make of one reply. It is journaled, so it holds none of the reply's text."""

from enum import StrEnum

from msgspec import Struct

COUNTING_STEP = 64  # OpenAI has counted reasoning in steps of this many tokens.


class CallOutcome(StrEnum):
    VALID = "valid"
    SKIPPED = "skipped"  # The call or its schema is too large to check, or the schema is not usable.

    # These two are the host's fault.
    NOT_JSON = "not_json"
    LEFT_IN_TEXT = "left_in_text"

    # Honest models make these two mistakes.
    NOT_OFFERED = "not_offered"
    AGAINST_SCHEMA = "against_schema"


class Damage(StrEnum):
    EMPTY = "empty"
    ONLY_REASONING = "only_reasoning"
    OFF_SCHEMA = "off_schema"
    TOKENIZER_MARKS = "tokenizer_marks"
    DOUBLED_CHUNKS = "doubled_chunks"
    ENDLESS_REPEAT = "endless_repeat"

    @property
    def words(self) -> str:
        """They complete the sentence "The reply …", in the past tense."""
        return _DAMAGE_WORDS[self]


_DAMAGE_WORDS = {
    Damage.EMPTY: "came back empty",
    Damage.ONLY_REASONING: "had only reasoning and no answer",
    Damage.OFF_SCHEMA: "ignored the strict JSON schema that was asked for",
    Damage.TOKENIZER_MARKS: "had garbled text, with a tokenizer's own marks in it",
    Damage.DOUBLED_CHUNKS: "had chunks that came twice",
    Damage.ENDLESS_REPEAT: "repeated one token without end",
}


class Seal(StrEnum):
    """What a reply's thinking blocks were signed with."""

    SIGNED = "signed"
    MISSING = "missing"
    REPEATED = "repeated"  # The same signature has come before, with other thinking.


class ReplyCheck(Struct, frozen=True, omit_defaults=True):
    calls: tuple[CallOutcome, ...] = ()
    # These are checksums, by which like is compared with like. A model's mistakes depend on the tool.
    tools: tuple[int, ...] = ()  # Of each call's tool, or 0 if its schema was not checked.
    tool_set: int = 0  # Of the first tool that was offered, which stands for the app.

    damage: Damage | None = None
    is_silent: bool = False  # It has no answer, which can be honest here, as after a tool's result.
    # These say what the reply could have shown. A reply that could not fail a check does not count for it.
    must_answer: bool = False
    must_fit_schema: bool = False
    has_text: bool = False
    ends_abruptly: bool = False  # In mid-sentence or in a call, and not at the request's own limit.
    text_checksum: int = 0  # Of its last line, if that ends in mid-sentence, as a fixed sign-off does.
    is_skipped: bool = False  # It is too large or too odd to check.

    seal: Seal | None = None
    signed_by: str = ""  # The model that its signature names.
