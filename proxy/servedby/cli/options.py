"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from servedby.errors import UserError

T = TypeVar("T")

TargetArgument = Annotated[str, typer.Argument(metavar="TARGET", help="A target's name.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AdminOption = Annotated[
    str | None,
    typer.Option(
        "--admin",
        metavar="URL",
        envvar="SERVEDBY_ADMIN_URL",
        show_default="http://127.0.0.1:9780",
        help="The proxy's admin port. Its token comes from SERVEDBY_ADMIN_TOKEN.",
    ),
]
ProxyConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Take the admin port and token from this configuration."),
]


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None
