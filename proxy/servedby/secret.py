"""Keys, tokens and URLs that hold them. They print as a placeholder, so a stray log line is harmless."""

import hmac
import html
import os
import re
from pathlib import Path
from urllib.parse import unquote

import msgspec

from servedby.errors import UserError
from servedby.files import MIB, read_text

PLACEHOLDER = "<secret>"

# A relay quotes an error inside its own, so text may have been escaped several times over.
MOST_ESCAPINGS = 3
_BACKSLASHED = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(\W))")


class Secret:
    __slots__ = ("_value",)

    def __init__(self, value: str) -> None:
        self._value = value

    def reveal(self) -> str:
        return self._value

    def matches(self, candidate: str) -> bool:
        """Compare in constant time."""
        return hmac.compare_digest(self._value.encode(), candidate.encode(errors="backslashreplace"))

    def scrub(self, text: str) -> str:
        """Remove this secret from text that someone else wrote, such as an upstream's error.

        Text that holds it escaped, as in JSON, a URL or HTML, is returned with its escapes undone.
        """
        if not self._value:
            return text

        text = plain = text.replace(self._value, PLACEHOLDER)
        for unescape in (_without_backslashes, _without_entities, unquote) * MOST_ESCAPINGS:
            plain = unescape(plain)
            if self._value in plain:
                text = plain = plain.replace(self._value, PLACEHOLDER)
        return text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self.matches(other._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return PLACEHOLDER


class SecretSource(msgspec.Struct, frozen=True):
    """Where a secret is kept. A file is read on every use, so its content can rotate."""

    env: str | None = None
    file: Path | None = None

    def read(self) -> Secret | None:
        """Return the secret, or None when no source is configured."""
        if self.file is not None:
            text = read_text(self.file, MIB)
            if re.match(r"\s*(export +)?[A-Z_][A-Z0-9_]*=[^=\s]", text):
                raise UserError(f"the file {self.file} must hold the secret alone, with no NAME= before it")
            return _checked(text, f"the file {self.file}")
        if self.env is None:
            return None
        if self.env not in os.environ:
            # Someone who pasted the secret itself here should not find it in a log or on the status page.
            if re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.env):
                raise UserError(f"the environment variable {self.env} is not set")
            raise UserError("no such environment variable is set; give its bare name, not the secret itself")
        return _checked(os.environ[self.env], f"the environment variable {self.env}")


def _without_backslashes(text: str) -> str:
    return _BACKSLASHED.sub(lambda match: match[3] or chr(int(match[1] or match[2], 16)), text)


def _without_entities(text: str) -> str:
    """Entities of a sane length only, since ``html`` raises on a very long number."""
    return re.sub(r"&#?\w{1,32};", lambda match: html.unescape(match[0]), text)


def _checked(text: str, origin: str) -> Secret:
    value = text.strip()
    if not value:
        raise UserError(f"{origin} is empty")
    if not value.isprintable():
        raise UserError(f"{origin} must hold the secret alone, on one line")
    return Secret(value)
