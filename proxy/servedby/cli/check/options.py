"""The flags of ``check``. Those that lmfpd has keep its names and defaults."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from servedby.check.report import Mode
from servedby.check.saved import LMFPD_ROUND

DEFAULT_TIMEOUT = 120
LONGEST_TIMEOUT = 2_147_483  # lmfpd's own limit.
MOST_RETRIES = 100
MOST_ROUNDS = 1_000  # Their report still fits the limit on saved answers.


class LmfpdCommand(TyperCommand):
    """lmfpd exits 1 on a wrong flag, where the usual code is 2."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            error.exit_code = 1
            raise


Models = Annotated[
    list[str] | None,
    typer.Option(
        "-m",
        "--model",
        metavar="A,B",
        show_default="$MODEL",
        help="One or more. On a terminal, omit it to pick one.",
        rich_help_panel="Connection",
    ),
]
ApiName = Annotated[
    str | None,
    typer.Option(
        "-a",
        "--api",
        metavar="API",
        show_default="the first that answers",
        help="responses, chatcompletion (cc), message or gemini.",
        rich_help_panel="Connection",
    ),
]

_probing = partial(typer.Option, rich_help_panel="Probes")

Timeout = Annotated[
    float,
    _probing(
        "--timeout", metavar="SECONDS", help="To the first byte, or to a whole JSON reply. 0 is no limit."
    ),
]

_UP_TO_A_ROUND = {"min": 1, "max": LMFPD_ROUND, "metavar": "N"}

Count = Annotated[int, _probing("--count", help="Probes in a round.", **_UP_TO_A_ROUND)]
Parallel = Annotated[
    int | None, _probing("-p", "--parallel", show_default="3", help="Probes at once.", **_UP_TO_A_ROUND)
]
Repeat = Annotated[int, _probing("-n", "--repeat", min=1, max=MOST_ROUNDS, metavar="N", help="Rounds.")]
Retries = Annotated[
    int,
    _probing("-r", "--retries", min=0, max=MOST_RETRIES, metavar="N", help="More tries for a failed probe."),
]
Agent = Annotated[
    bool,
    _probing("--agent", help="Also run a short tool loop, to test routing, the bill, the cache and tools."),
]
Strict = Annotated[bool, _probing("-s", "--strict", help="Never stop or cut a list, and require all three.")]
Challenges = Annotated[
    Path | None, _probing("--challenges", metavar="FILE", help="Your own challenges, as many as --count.")
]
ModeChoice = Annotated[
    Mode,
    _probing("--mode", metavar="MODE", help="raw, app (under --system-prompt-file) or both, side by side."),
]
ContextTokens = Annotated[
    int | None,
    _probing(
        "--context",
        min=1000,
        max=2_000_000,
        metavar="N",
        help="Also check that all of a prompt of N tokens arrives.",
    ),
]
Tokenizer = Annotated[bool, _probing("--tokenizer", help="Also identify the tokenizer from token counts.")]
MaxProbes = Annotated[
    int, _probing("--max-probes", min=4, max=60, metavar="N", help="The most requests for --tokenizer.")
]
TokenizerBankFile = Annotated[
    Path | None,
    _probing("--tokenizer-bank", metavar="FILE", help="A tokenizer_bank.json. Implies --tokenizer."),
]

Expect = Annotated[
    str | None,
    typer.Option(
        "--expect", metavar="MODEL", show_default="--model", help="The bank model that should answer."
    ),
]
Input = Annotated[
    Path | None,
    typer.Option("--input", metavar="FILE", help="Recompute a saved report or batch, with no request."),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="Save the JSON report, or as FILE.html the scorecard."),
]
NoUpdateCheck = Annotated[bool, typer.Option("--no-update-check", help="Does nothing. lmfpd has this flag.")]
