"""Output for people and for scripts. Results go to stdout; progress and warnings go to stderr."""

import msgspec
import typer
from rich.console import Console

# Markup is off, because model names and answers are someone else's text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: str) -> str:
    """Replace control characters, with which an upstream's text could drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text)


def percent(probability: float) -> str:
    """No sample of this size supports a flat 0% or 100%."""
    if probability < 0.001:
        return "<0.1%"
    return ">99.9%" if probability > 0.999 else f"{probability:.1%}"


def print_result(text: str, style: str | None = None) -> None:
    """Unlike ``out.print``, this leaves long lines whole, so that a path or a command can be copied."""
    out.print(printable(text), style=style, soft_wrap=True)


def print_note(text: str) -> None:
    """The same on stderr."""
    err.print(printable(text), soft_wrap=True)


def warn(message: str) -> None:
    err.print(f"warning: {printable(message)}", style="yellow", soft_wrap=True)


def print_json(value: object) -> None:
    """JSON is UTF-8, whatever the locale."""
    typer.echo(msgspec.json.format(msgspec.json.encode(value)))
