"""Ratings on a terminal."""

from rich import box
from rich.table import Table

from servedby.blind.documents import Fingerprinted, Ratings, RatingSummary
from servedby.cli.shared.terminal import out, printable


def print_ratings(ratings: Ratings) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("Model", overflow="fold")
    for heading in ("Mean", "95% interval", "Ratings"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Fingerprint at the time", overflow="fold")

    for each in ratings.models:
        name = each.target if each.target.endswith(each.model) else f"{each.target} ({each.model})"
        said = "\n".join(_verdict(found, len(each.fingerprints) > 1) for found in each.fingerprints)
        table.add_row(printable(name), *_figures(each.scores), printable(said))
    table.add_row("Overall", *_figures(ratings.overall), style="bold")

    out.print(table)
    if ratings.withheld:
        out.print(
            "This session's rating counts only in Overall for now. In its row it would reveal the model.",
            style="dim",
        )


def _figures(scores: RatingSummary) -> tuple[str, str, str]:
    if scores.interval is None:
        return "-", "-", "0"
    low, high = scores.interval
    return f"{scores.mean:.2f}", f"{low:.1f} to {high:.1f}", f"{scores.count:,}"


def _verdict(found: Fingerprinted, is_one_of_several: bool) -> str:
    words = f"{found.attribution or 'not attributed'}, {found.identity}, {found.drift}"
    return f"{words}: {found.scores.mean:.2f} from {found.scores.count:,}" if is_one_of_several else words
