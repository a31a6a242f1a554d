"""Options that several commands share."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from servedby.config.values import Duration, parse_time
from servedby.errors import UserError

T = TypeVar("T")

TIME_HELP = "Such as 2h (ago), 2026-03-01T14:00 (local), 2026-03-01T14:00Z, or epoch seconds."

TargetArgument = Annotated[str, typer.Argument(metavar="TARGET", help="A target's name.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AdminOption = Annotated[
    str | None,
    typer.Option(
        "--admin",
        metavar="URL",
        envvar="SERVEDBY_ADMIN_URL",
        show_default="http://127.0.0.1:9780",
        help="The proxy's admin port. Set a remote or configured token in SERVEDBY_ADMIN_TOKEN.",
    ),
]
ProxyConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Take the admin port and token from this configuration."),
]


def time_parameter(flag: str, text: str) -> str:
    """Prepare a time for the API. A date is read in our zone, and a duration goes by the proxy's clock."""
    with contextlib.suppress(ValueError):
        Duration.parse(text)
        return text
    return f"{parsed(flag, lambda each: parse_time(each, time.time()), text):016.6f}"


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
