"""The chat loop. The conversation lives here alone: the proxy stores none of it."""

import importlib
import re
import sys

from servedby.blind.documents import HIGHEST_SCORE, LONGEST_NOTE, LOWEST_SCORE
from servedby.cli.blind.client import BlindClient
from servedby.cli.blind.view import print_ratings
from servedby.cli.shared.terminal import out, print_result, printable, warn
from servedby.dialects.base import Finish, Json
from servedby.errors import UserError
from servedby.files import decode_text

HELP = """\
/another-model     put your first prompt to a different hidden model
/rate 1-5 [note]   rate this model; 5 is best
/ratings           show the ratings so far
/quit              leave (or Ctrl-D); Ctrl-C stops a reply"""

_COMMAND = re.compile(r"(/[\w-]+)(?:\s+(.*))?")  # So a prompt may start with a path.
_SCORES = {str(score): score for score in range(LOWEST_SCORE, HIGHEST_SCORE + 1)}
_ENDINGS = {Finish.LENGTH: "The reply reached its length limit.", Finish.REFUSAL: "The model refused."}


class BlindChat:
    def __init__(self, client: BlindClient) -> None:
        self._client = client
        self._session = client.start()
        self._models_met = 1
        self._turns: list[Json] = []
        self._first_prompt: str | None = None

    def run(self) -> None:
        if sys.stdin.isatty():
            importlib.import_module("readline")  # Gives `input` its history and editing keys.
        out.print(f"You are talking to a hidden model.\n{HELP}", style="dim")

        while True:
            try:
                line = _read_line()
                if line in ("/quit", "/exit"):
                    return
                self._take(line)
            except UserError as error:
                warn(str(error))
            except (EOFError, KeyboardInterrupt):
                out.print()
                return

    def _take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line)
        match command and command[1]:
            case None if line:
                self._say(line)
            case "/another-model":
                self._change_model()
            case "/rate" if command:
                self._rate(command[2] or "")
            case "/ratings":
                print_ratings(self._client.ratings(self._session))
            case "/help":
                out.print(HELP)
            case str(unknown):
                raise UserError(f"there is no command {unknown}; see /help")

    def _say(self, prompt: str) -> None:
        """A prompt that gets no whole reply stays out of the conversation, so it can be sent again."""
        if not self._turns:
            self._first_prompt = prompt
        turns = [*self._turns, {"role": "user", "content": prompt}]
        text, ending = "", None

        out.print(f"model {self._models_met}> ", style="bold cyan", end="")
        try:
            for reply in self._client.ask(self._session, turns):
                shown, text = len(text), reply.text
                ending = _ENDINGS.get(reply.finish) if reply.finish else None
                print(printable(text[shown:].replace("\r", "")), end="", flush=True)
        except KeyboardInterrupt:
            text, ending = "", "Stopped. The model won't remember this exchange."
        finally:
            print(flush=True)

        if ending:
            out.print(ending, style="dim")
        if text:
            self._turns = [*turns, {"role": "assistant", "content": text}]

    def _change_model(self) -> None:
        try:
            self._session = self._client.start(other_than=self._session)
        except UserError as error:
            raise UserError(f"{error}; staying with this one") from None

        self._models_met += 1
        self._turns = []
        out.print("A new session, with a different hidden model.", style="dim")
        if self._first_prompt is not None:
            print_result(f"you> {self._first_prompt}")
            self._say(self._first_prompt)

    def _rate(self, arguments: str) -> None:
        word, *rest = arguments.split(maxsplit=1) or [""]
        note = "".join(rest)
        if word not in _SCORES:
            raise UserError("/rate takes a whole number from 1 to 5, then a note if you like")
        if len(note) > LONGEST_NOTE:
            raise UserError(f"a note can have {LONGEST_NOTE:,} characters, and this one has {len(note):,}")

        receipt = self._client.rate(self._session, _SCORES[word], note)
        instead = ", in place of your earlier rating" if receipt.replaced else ""
        out.print(f"Rated model {self._models_met}: {word} of {HIGHEST_SCORE}{instead}.", style="dim")


def _read_line() -> str:
    if sys.stdin.isatty():
        line = input("\nyou> ").encode(errors="surrogateescape")
    elif not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return decode_text(line, "your line").strip()
