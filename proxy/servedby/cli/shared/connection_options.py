"""The flags that say where ``check`` and ``bank enroll`` connect. lmfpd's keep their names and defaults."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

_option = partial(typer.Option, rich_help_panel="Connection")

BaseUrl = Annotated[
    str | None,
    _option(
        "-b",
        "--base-url",
        "--baseurl",
        metavar="URL",
        show_default="$BASE_URL",
        help="A base URL or an endpoint.",
    ),
]
ApiKey = Annotated[
    str | None,
    _option("-k", "--api-key", "--apikey", metavar="KEY", show_default="$API_KEY", help="The API key."),
]
Model = Annotated[
    str | None,
    _option(
        "-m", "--model", metavar="NAME", show_default="$MODEL", help="On a terminal, omit it to pick one."
    ),
]
ApiName = Annotated[
    str | None,
    _option(
        "-a",
        "--api",
        metavar="API",
        show_default="responses",
        help="responses, chatcompletion (cc), message or gemini.",
    ),
]
Headers = Annotated[
    list[str] | None,
    _option("-H", "--header", metavar="'NAME: VALUE'", help="Send this header too. May be repeated."),
]
ConfigFile = Annotated[
    Path | None,
    _option("--config", metavar="FILE", help="Take the connection and the bank from this file."),
]
TargetName = Annotated[str | None, _option("--target", metavar="NAME", help="The target in --config.")]
Effort = Annotated[str | None, _option("-e", "--effort", metavar="LEVEL", help="Reasoning effort.")]
Tier = Annotated[
    Literal["flex", "default", "fast", "ultrafast"] | None,
    _option("-t", "--service-tier", metavar="TIER", help="flex, default, fast or ultrafast."),
]
NoStream = Annotated[bool, _option("-ns", "--no-stream", help="Ask for a JSON reply, not a stream.")]
SystemPromptFile = Annotated[
    Path | None, _option("--system-prompt-file", metavar="FILE", help="A system prompt, such as an app's.")
]
