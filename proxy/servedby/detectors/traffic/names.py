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
_NEUTRAL_WORD = re.compile("v|preview|exp|experimental|beta|latest|instruct|it|chat|reasoner|versatile")
_LESSER_WORD = re.compile(
    "mini|nano|micro|lite|light|tiny|small|flashx?|airx?|haiku|luna|terra|spark|distill"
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

    wanted_words, got_words = _words(wanted), _words(got)
    (wanted_version, wanted_size), (got_version, got_size) = _numbers(wanted), _numbers(got)
    if not wanted_words <= got_words or not (wanted_words or wanted_version):
        return False
    if wanted_size and got_size and not (wanted_size <= got_size or got_size <= wanted_size):
        return False
    if not wanted_version and len(wanted_words) == 1 and (got_version or len(wanted.words) > 1):
        return True  # A vendor's bare name, such as `deepseek-reasoner`, stands for its model of the day.
    is_lesser = any(map(_LESSER_WORD.fullmatch, got_words - wanted_words))
    return wanted_version in ([], got_version) and not is_lesser


def _without_prefix(asked: str) -> list[ModelName]:
    """Hosts put their own or the vendor's name in front, as in `openai-gpt-4.1`."""
    words = asked.rpartition("/")[2].split("-")
    starts = range(1, min(_MOST_PREFIX_WORDS + 1, len(words)))
    names = (ModelName.parse("-".join(words[at:])).base for at in starts if "".join(words[:at]).isalpha())
    return [name for name in names if name.words and name.version]


def _words(name: ModelName) -> set[str]:
    return {word for word in name.words if not _NEUTRAL_WORD.fullmatch(word)}


def _numbers(name: ModelName) -> tuple[list[str], set[str]]:
    """The version, and the numbers of parameters."""
    sizes = set(filter(_PARAMETERS.fullmatch, name.version))
    version = [part for part in name.version if part not in sizes and not _NOT_A_VERSION.fullmatch(part)]
    return version[:-1] if version[1:] and version[-1] == "0" else version, sizes
