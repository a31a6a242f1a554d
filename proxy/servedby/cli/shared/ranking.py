"""An attribution and an identity verdict, for people. ``score`` and ``check`` share it."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from servedby.cli.shared.terminal import printable
from servedby.fingerprint.identity import Identity, IdentityState
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Decision

CANDIDATES_SHOWN = 5
FAMILIES_SHOWN = 3

_IDENTITY_STYLES = {IdentityState.MATCH: "green", IdentityState.MISMATCH: "red"}


def analysis_view(analysis: Analysis, title: str = "") -> RenderableType:
    heading = Text(printable(f"{title}: {headline(analysis)}" if title else headline(analysis)), style="bold")
    notes = [Text(printable(note), style="dim") for note in _notes(analysis)]
    details = [_candidates(analysis), *notes] if analysis.results else notes
    return Group(heading, Padding.indent(Group(*details), 2))


def headline(analysis: Analysis) -> str:
    if analysis.decision is Decision.UNSCORABLE:
        return "no usable answer"
    if analysis.decision is Decision.NOT_MODEL:
        return "not a language model's lists"
    if analysis.decision is Decision.UNKNOWN:
        return f"unknown: no model of the bank plainly fits, and {analysis.results[0].model} is the nearest"

    named = f"{analysis.prediction}, {percent(analysis.probability or 0)}"
    if analysis.decision is Decision.PARTIAL:
        return f"{named} (partial: {analysis.answers} of {POOL_SIZE} answers)"
    return named


def identity_view(identity: Identity) -> RenderableType:
    label = (f"Identity: {identity.state}.", f"bold {_IDENTITY_STYLES.get(identity.state, 'yellow')}")
    return Text.assemble(label, " ", printable(identity_sentence(identity)))


def identity_sentence(identity: Identity) -> str:
    expected = identity.expected or "the expected model"
    if identity.state is IdentityState.UNLISTED:
        return f"The bank lacks {expected}, so it can't be checked. `servedby bank enroll` can add it."
    if identity.state is IdentityState.MATCH:
        return f"The answers fit {expected}."
    if identity.is_unusual:
        return (
            f"The answers are unusual for {expected}, but are not like another model's either. "
            "A reseller's own prompt or sampling settings can cause this."
        )
    if identity.state is IdentityState.UNDECIDED:
        lean = f" Some lean towards {identity.suspect}." if identity.suspect else ""
        return f"These answers neither confirm {expected} nor rule it out.{lean} More rounds may settle it."

    sentences = [f"These are not all {expected}'s answers."]
    if share := identity.foreign_share:
        sentences.append(
            f"About {share.estimate:.0%} look foreign (95% interval: {share.low:.0%} to {share.high:.0%})."
        )
    if identity.suspect:
        relative = "" if identity.is_clear else ", a relative, so this may be only an update"
        sentences.append(f"They most resemble {identity.suspect}{relative}.")
    return " ".join(sentences)


def percent(probability: float) -> str:
    """No sample of this size supports a flat 0% or 100%."""
    if probability < 0.001:
        return "<0.1%"
    return ">99.9%" if probability > 0.999 else f"{probability:.1%}"


def _candidates(analysis: Analysis) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in ("Model", "Family"):
        table.add_column(column, overflow="fold")
    for column in ("Probability", "Similarity"):
        table.add_column(column, justify="right")

    for candidate in analysis.results[:CANDIDATES_SHOWN]:
        names = (Text(printable(name)) for name in (candidate.model, candidate.family))
        table.add_row(*names, percent(candidate.probability), f"{candidate.similarity:.3f}")
    return table


def _notes(analysis: Analysis) -> Iterator[str]:
    if analysis.results:
        families = list(analysis.families.items())[:FAMILIES_SHOWN]
        yield "Families: " + ", ".join(f"{family} {percent(share)}" for family, share in families)

        label = "calibrated" if analysis.calibrated else "not calibrated"
        yield f"Probabilities are {label} ({analysis.scorer}), among the bank's models."

    if analysis.decision is Decision.UNSCORABLE:
        yield "Every answer failed, or had too few numbers."
    if analysis.screened:
        yield f"{answers(analysis.screened)} set aside: a count, a pattern or a random generator's output."
    if analysis.skewed:
        yield f"{answers(analysis.skewed)} skewed by the prompt: only high numbers were used."
    if analysis.duplicates:
        yield duplicates_note(analysis.duplicates)


def duplicates_note(count: int) -> str:
    return (
        f"{answers(count)} repeated an earlier one, which is a sign of caching. Identical answers count once."
    )


def answers(count: int) -> str:
    return "1 answer" if count == 1 else f"{count} answers"
