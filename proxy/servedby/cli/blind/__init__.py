"""``servedby blind``"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from servedby.admin.documents import Page
from servedby.blind.documents import RatingNote, Ratings
from servedby.cli.blind.chat import BlindChat
from servedby.cli.blind.client import TOKEN_VARIABLE, BlindClient
from servedby.cli.blind.view import print_ratings
from servedby.cli.shared.admin_client import AdminClient
from servedby.cli.shared.options import AdminOption, JsonOption, ProxyConfigOption
from servedby.cli.shared.terminal import print_json, print_result

app = typer.Typer(name="blind", help="Chat with a hidden model, and rate it.", no_args_is_help=True)


@app.command()
def chat(
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            envvar="SERVEDBY_URL",
            show_default="http://127.0.0.1:8080",
            help=f"The proxy's traffic port. The blind token comes from {TOKEN_VARIABLE}.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take the traffic port and blind token from this configuration."),
    ] = None,
) -> None:
    """Chat with a hidden model from the pool. Type /help for the commands."""
    BlindChat(BlindClient(url, config)).run()


@app.command()
def ratings(
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
    with_notes: Annotated[bool, typer.Option("--notes", help="Add the latest 50 notes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show each model's ratings, beside what its fingerprint said at the time."""
    client = AdminClient(admin, config)
    found = client.call("GET", "/blind/ratings", Ratings)
    notes = client.call("GET", "/blind/notes?limit=50", Page[RatingNote]).items if with_notes else []
    if as_json:
        print_json(
            {"models": found.models, "overall": found.overall} | ({"notes": notes} if with_notes else {})
        )
        return

    print_ratings(found)
    for note in notes:
        when = datetime.fromtimestamp(note.at, UTC)
        print_result(f"\n{note.target}, rated {note.score} on {when:%Y-%m-%d}", "bold")
        print_result(note.note)
