"""Made-up prose and source code, which vary enough to pass for a coding agent's work."""

from random import Random

TOKENS_A_SENTENCE = 14
TOKENS_A_LINE = 12

_NOUNS = ("parser", "cache", "queue", "handler", "client", "schema", "index", "buffer", "worker", "session")
_VERBS = ("reads", "checks", "updates", "builds", "sorts", "sends", "loads", "keeps", "merges", "closes")
_SENTENCES = (
    "The {a} {does} each {b} before the {c} sees it.",
    "I will look at how the {a} {does} its {b}.",
    "That explains why the {a} fails when the {b} is empty.",
    "Nothing else {does} the {a}, so the change is safe for the {b}.",
    "The test for the {a} passes now, but the {b} still {does} an old {c}.",
    "Next comes the {a}, which {does} the {b} twice.",
)
_LINES = (
    "def {does}_{a}({b}, {c}=None):",
    "    {a} = {b}.{does}({c}, limit={n})",
    "    if not {a} or len({b}) > {n}:",
    '        raise ValueError("The {a} has no {b}.")',
    "    # The {a} {does} each {b} first.",
    "    return [{a} for {a} in {b} if {a}.{c}]",
)


def prose(sentences: int, rng: Random) -> str:
    return " ".join(_filled(_SENTENCES, rng) for _ in range(sentences))


def source_code(lines: int, rng: Random) -> str:
    return "\n".join(_filled(_LINES, rng) for _ in range(lines))


def _filled(patterns: tuple[str, ...], rng: Random) -> str:
    a, b, c = rng.sample(_NOUNS, 3)
    return rng.choice(patterns).format(a=a, b=b, c=c, does=rng.choice(_VERBS), n=rng.randrange(2, 64))
