"""Small values that people type, in the configuration and on the command line. Parsing raises ValueError."""

import difflib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Self
from urllib.parse import urlsplit

from servedby.units import DAY, HOUR, MINUTE

_SECONDS_IN = {"y": 365 * DAY, "w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([ywdhms])\s*"
_LONGEST_DURATION = 100 * _SECONDS_IN["y"]  # Keeps every date that we compute representable.
_CLOCKS_DIFFER_BY = 5.0


class Duration(float):
    """Seconds, written as ``90s``, ``1h30m`` or ``7d``."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(f"(?:{_DURATION_PART})+", text.strip()):
            raise ValueError(f"{text!r} is not a duration; give a unit, as in 30s, 15m, 1h30m or 7d")

        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(_DURATION_PART, text))
        if not 1 <= seconds <= _LONGEST_DURATION:
            raise ValueError(f"{text!r} is not between 1 second and 100 years")
        return cls(seconds)

    def __str__(self) -> str:
        """The two largest units, which is as much as a person wants to read."""
        parts: list[str] = []
        rest = round(self)
        for unit in "dhms":
            amount, rest = divmod(rest, _SECONDS_IN[unit])
            if amount or parts:
                parts.append(f"{amount}{unit}" if amount else "")
        return "".join(parts[:2]) or "0s"


def parse_time(text: str, now: float, zone: tzinfo | None = None) -> float:
    """A past time: how long ago, ISO 8601, or epoch seconds. One with no zone is in ``zone``, or local."""
    word = text.strip()
    if re.fullmatch(f"(?:{_DURATION_PART})+(?:ago)?", word):
        return max(now - Duration.parse(word.removesuffix("ago")), 0.0)

    try:
        if re.fullmatch(r"@?\d{9,}(\.\d*)?", word):
            at = float(word.removeprefix("@"))
        else:
            date = datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "Z", word.upper()))
            at = date.replace(tzinfo=date.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        examples = "2h for two hours ago, 2026-03-01T14:00, 2026-03-01T14:00Z or epoch seconds"
        raise ValueError(f"{text!r} is not a time; give one such as {examples}") from None

    if at > now + _CLOCKS_DIFFER_BY:
        hint = "epoch times are in seconds" if word.isdecimal() else "check its time zone"
        raise ValueError(f"{text!r} is in the future; {hint}")
    return min(max(at, 0.0), now)


@dataclass(frozen=True, repr=False)
class Address:
    """A host and port to listen on. Port 0 takes any free one."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.strip().rpartition(":")
        if not (colon and port.isdecimal() and int(port) < 2**16) or "/" in host or not host.isascii():
            raise ValueError(f"{text!r} is not HOST:PORT, as in 127.0.0.1:8080")
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def __repr__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HttpUrl(str):
    """An absolute http or https URL, with no credentials and no trailing slash. It may have a query."""

    @classmethod
    def parse(cls, text: str) -> Self:
        # The text is never quoted back, because a mistyped URL may hold a key.
        wrong = ValueError("not a URL such as https://api.example.com/v1")
        try:
            parts = urlsplit(text.strip())
            host = (parts.hostname or "").encode("idna")
        except ValueError:
            raise wrong from None

        if parts.scheme not in ("http", "https") or not host or not _is_one_word(text.strip()):
            raise wrong
        if parts.username is not None:
            raise ValueError("the URL must not hold a user name or password")

        try:
            _ = parts.port
        except ValueError:
            raise ValueError("the URL's port is not a number up to 65535") from None
        return cls(parts._replace(path=parts.path.rstrip("/"), fragment="").geturl())


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(choices[:30])}" if choices else "there are none"


def _is_one_word(text: str) -> bool:
    return text.isprintable() and " " not in text
