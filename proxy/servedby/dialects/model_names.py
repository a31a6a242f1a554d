"""A model's name without the parts that resellers and APIs add, which change no model."""

import functools
import re

import msgspec

LONGEST_NAME = 200  # Names come from upstreams too, and the patterns below must stay cheap.

_TAGS = re.compile(r"\[[^\]]*\]|【[^】]*】|\([^)]*\)")  # [official]…, …[1m], …(high)
_VENDOR = re.compile(r"^(?:.*/)?(?:(?:us-gov|[a-z]+)\.)*(?=[a-z])|^.*/")  # openai/…, models/…, us.anthropic.…
_ROUTING = re.compile(
    r"(?::(?:free|nitro|floor|exacto|online|extended|thinking|latest))+$"  # OpenRouter's and Ollama's
    r"|-v\d+:\d+(?::\d+k)?$|(?<=\d)-v1$"  # Bedrock's
)
_SEPARATORS = re.compile(r"[\s._@-]+")
_DATE = re.compile(r"-(?:latest|(?:20\d\d-?|\d\d)?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01]))$")
_MODE = re.compile(r"-((?:non?-?)?thinking(?:-\d+k|-\d{4,6})?|none|minimal|low|medium|x?high)$")
_PARTS = re.compile(r"[^\W\d_]+|\d+[^\W\d_]*")

# In these series the vendor releases `-thinking` as a model of its own.
_THINKING_MODELS = re.compile(r"(?:kimi-k2|qwen-?3-.*b)-thinking$")

_AGENTS = re.compile(r"search|sonar|compound|:online|multi-agent|@preset|computer-use", re.IGNORECASE)


class ModelName(msgspec.Struct, frozen=True):
    """``claude-4.5-sonnet-20250929-thinking`` has the words ``claude sonnet`` and the version ``4 5``."""

    words: tuple[str, ...]  # Sorted, because vendors reorder them.
    version: tuple[str, ...]  # The parts that start with a digit, in their order.
    date: str = ""  # A snapshot's month and day.
    mode: str = ""  # A suffix that sets the reasoning, such as `thinking` or `high`.

    @classmethod
    def parse(cls, name: str) -> "ModelName":
        return cls._parse(name[:LONGEST_NAME])

    @classmethod
    @functools.lru_cache(maxsize=1024)  # Detectors read the same few names at every step.
    def _parse(cls, name: str) -> "ModelName":
        text = _TAGS.sub("", name.lower()).strip()
        text = _SEPARATORS.sub("-", _ROUTING.sub("", _VENDOR.sub("", text)))

        date, modes = "", list[str]()
        while True:
            mode = _MODE.search(text)
            # With no version before it, the word is part of the name, as in `mistral-medium`.
            if mode and re.search(r"\d", text[: mode.start()]) and not _THINKING_MODELS.match(text):
                text, modes = text[: mode.start()], [mode[1], *modes]
            elif not date and (dated := _DATE.search(text)):
                text, date = text[: dated.start()], "".join(dated.groups(""))
            else:
                break

        parts = _PARTS.findall(text)
        version = [part for part in parts if part[0].isdecimal()]
        if len(version) > 1 and version[-1] == "0":  # claude-sonnet-4-0 is claude-sonnet-4.
            version.pop()
        words = sorted(part for part in parts if not part[0].isdecimal())
        return cls(tuple(words), tuple(version), date, "-".join(modes))

    @property
    def base(self) -> "ModelName":
        """Without the date and the mode."""
        return ModelName(self.words, self.version)


def is_agent(name: str) -> bool:
    """Whether the name alone makes the server search, run code or call other models."""
    return bool(_AGENTS.search(name))


def names_agree(first: str, second: str) -> bool:
    """Whether two names differ only in vendor prefix, tags, date, reasoning mode, spelling or word order."""
    return ModelName.parse(first).base == ModelName.parse(second).base
