"""Whether the model that a reply names can be the one that was asked for."""

import functools
import re

from servedby.dialects.model_names import LONGEST_NAME, ModelName

# Whoever asks for one of these leaves the choice to the provider.
_ROUTERS = re.compile(r"(?:^|/)(?:auto|default|free|[\w-]*router|preset/.*)$|^@preset/|-auto$")

# How a model is stored or served, and the year or month of its release, make it no other model.
_PACKAGING = re.compile(
    r"[-_.:](?:(?:mx|nv)?(?:fp|bf|int)\d+|i?q\d\w*|gguf|awq|gptq|mlx|(?:\d\d-)?20\d\d(?!-?\d))(?![a-z\d])"
)
_NEUTRAL_WORDS = frozenset(
    (
        "v",
        "preview",
        "exp",
        "experimental",
        "beta",
        "latest",
        "instruct",
        "it",
        "chat",
        "reasoner",
        "versatile",
    )
)
_LESSER_WORDS = frozenset(
    (
        "mini",
        "nano",
        "micro",
        "lite",
        "light",
        "tiny",
        "small",
        "flash",
        "air",
        "haiku",
        "luna",
        "terra",
        "distill",
    )
)
_NOT_A_VERSION = re.compile(r"\d{3,}|0\d|\d+[ek]")  # A build, a date, a context length or a count of experts.
_PARAMETERS = re.compile(r"\d+[bm]")
_MOST_PREFIX_WORDS = 2


@functools.lru_cache(maxsize=1024)
def can_answer_for(reported: str, asked: str) -> bool:
    """Honest replies reorder, date and extend the name. They drop no word of it, and add no cheaper tier."""
    asked, reported = (_PACKAGING.sub("", name[:LONGEST_NAME].lower()) for name in (asked, reported))
    if _ROUTERS.search(asked):
        return True

    wanted, got = ModelName.parse(asked), ModelName.parse(reported)
    if got.base in (wanted.base, *_without_prefix(asked)):
        return True

    wanted_words, got_words = (set(name.words) - _NEUTRAL_WORDS for name in (wanted, got))
    (wanted_version, wanted_size), (got_version, got_size) = _numbers(wanted), _numbers(got)
    if not wanted_words <= got_words or not (wanted_words or wanted_version):
        return False
    if wanted_size and got_size and not (wanted_size <= got_size or got_size <= wanted_size):
        return False
    if not wanted_version and len(wanted_words) == 1:
        return True  # A vendor's bare name, such as `deepseek-reasoner`, stands for its model of the day.
    return wanted_version in ([], got_version) and not (got_words - wanted_words) & _LESSER_WORDS


def _without_prefix(asked: str) -> list[ModelName]:
    """Hosts put their own or the vendor's name in front, as in `openai-gpt-4.1`."""
    words = asked.rpartition("/")[2].split("-")
    starts = range(1, min(_MOST_PREFIX_WORDS + 1, len(words)))
    names = (ModelName.parse("-".join(words[at:])).base for at in starts if "".join(words[:at]).isalpha())
    return [name for name in names if name.words and name.version]


def _numbers(name: ModelName) -> tuple[list[str], set[str]]:
    """The version, and the numbers of parameters."""
    sizes = set(filter(_PARAMETERS.fullmatch, name.version))
    version = [part for part in name.version if part not in sizes and not _NOT_A_VERSION.fullmatch(part)]
    return version[:-1] if version[1:] and version[-1] == "0" else version, sizes
