"""The entry point. A command's module is imported only when it runs, which keeps ``--help`` quick."""

import errno
import gc
import importlib
import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from servedby import __version__
from servedby.errors import UserError

# Each name is a module of this package that defines ``app``.
COMMANDS = {
    "init": "Write a configuration for an upstream's models.",
    "serve": "Run the proxy.",
    "demo": "Run the whole product against a simulated provider, offline.",
    "check": "Audit an endpoint once, now, with no proxy.",
    "score": "Attribute saved answers to a model.",
    "compare": "Test two files of saved answers for drift.",
    "bank": "Fetch, inspect, evaluate and extend the reference bank.",
    "status": "Show what a running proxy knows about its targets.",
    "probe": "Have a running proxy probe a target now.",
    "accept": "Accept a target's alarms, or one kind of them.",
    "block": "Apply a target's guard by hand for a while.",
    "suspend": "Suspend a target's guard for a while.",
    "gate": "Exit 0 only if a target is a fresh match with no page.",
    "report": "Show each target's incidents and shares of time over a period.",
    "evidence": "Export a target's evidence, or verify an archive.",
    "blind": "Chat with a hidden model, and rate it.",
    "notify": "Try the configured notifiers.",
    "config": "Validate a configuration file.",
}


class LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Return a stand-in with the summary alone, which is all that the list of commands needs."""
        return TyperCommand(cmd_name, help=COMMANDS[cmd_name]) if cmd_name in COMMANDS else None

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        self.commands = {name: self.get_command(ctx, name) for name in COMMANDS}  # For "Did you mean".
        name, stand_in, rest = super().resolve_command(ctx, args)
        return name, stand_in and load_command(str(name)), rest


def load_command(name: str) -> Any:
    # Imported modules live until the end, so the garbage collector need not walk them, now or later.
    gc.disable()
    try:
        module_app: typer.Typer = importlib.import_module(f"servedby.cli.{name}").app
    finally:
        gc.freeze()
        gc.enable()
    module_app._add_completion = False
    return typer.main.get_command(module_app)


app = typer.Typer(cls=LazyGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"servedby {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find out which model really serves an LLM endpoint."""


def main() -> None:
    # One process serves one core. numpy reads this when it is first imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A narrow locale lacks some characters of names and tables.

    try:
        app(prog_name="servedby")
    except UserError as error:
        sys.exit(f"error: {error}")
    except UnicodeEncodeError:  # Python passes such bytes on as they came, which only a path can take.
        sys.exit(f"error: an argument or a variable is not {sys.getfilesystemencoding()} text")
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        sys.stdout = None  # Or Python would try to flush it again on the way out.
        sys.exit(f"error: cannot write the output: {error.strerror}")
