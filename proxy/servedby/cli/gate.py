"""``servedby gate``"""

from typing import Annotated
from urllib.parse import urlencode

import typer

from servedby.admin.documents import Gate, GateDocument
from servedby.cli.shared.admin_client import AdminClient, target_path
from servedby.cli.shared.calling import Unavailable
from servedby.cli.shared.options import (
    TIME_HELP,
    AdminOption,
    ProxyConfigOption,
    TargetArgument,
    parsed,
    time_parameter,
)
from servedby.cli.shared.terminal import print_result
from servedby.config.values import Duration

# 1 and 2 are taken: they mean bad input and a wrong flag, as for every command.
EXIT_CODES = {Gate.MATCH: 0, Gate.MISMATCH: 3, Gate.CANNOT_TELL: 4}

app = typer.Typer()


@app.command()
def gate(
    target: TargetArgument,
    max_age: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 2h.", show_default="three intervals")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=TIME_HELP)] = None,
    admin: AdminOption = None,
    config: ProxyConfigOption = None,
) -> None:
    """Exit 0 on a fresh match, 3 on a fresh mismatch or page, and 4 when the proxy can't tell or is away.

    It also exits 4 if traffic diverges with no page, or if follow-ups are on and can't test it.
    With --since, it exits 0 only if there was no doubt since then, and 3 if an incident falls in that time.
    """
    query = {}
    if max_age:
        parsed("--max-age", Duration.parse, max_age)
        query["max_age"] = max_age
    if since is not None:
        query["since"] = time_parameter("--since", since)

    try:
        path = target_path(target, f"/gate?{urlencode(query)}")
        found = AdminClient(admin, config).call("GET", path, GateDocument)
    except Unavailable as error:
        found = GateDocument(Gate.CANNOT_TELL, str(error))

    print_result(f"{found.result.replace('_', ' ')}: {found.reason}")
    raise typer.Exit(EXIT_CODES[found.result])
