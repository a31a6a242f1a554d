"""Prints an attribution and an identity verdict. ``score`` and ``check`` share it."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from servedby.check.judge import Conclusion
from servedby.cli.shared.terminal import percent, printable
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.reading import merged, named
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Candidate, Decision, Scorer
from servedby.replies.result import Damage

CANDIDATES_SHOWN = 5
FAMILIES_SHOWN = 3

_IDENTITY_STYLES = {IdentityState.MATCH: "green", IdentityState.MISMATCH: "red"}


def analysis_view(analysis: Analysis, scorer: Scorer, title: str) -> RenderableType:
    def name(model: str) -> str:
        """No answer can choose among twins, so they are shown as one model."""
        return named(min({model, *scorer.twins(model)}), scorer)

    ranking = merged(analysis.results, name)
    leader = next((each for each in ranking if each.model == name(analysis.results[0].model)), None)
    heading = Text(printable(f"{title}: {_headline(analysis, leader)}"), style="bold")
    notes = [Text(printable(note), style="dim") for note in _notes(analysis)]
    details = [_candidates(ranking, is_named=analysis.prediction is not None), *notes] if ranking else notes
    return Group(heading, Padding.indent(Group(*details), 2))


def _headline(analysis: Analysis, leader: Candidate | None) -> str:
    if analysis.decision is Decision.NOT_MODEL:
        return "not a language model's lists"
    if leader is None:
        return "no usable answer"
    if analysis.decision is Decision.UNKNOWN:
        return f"unknown: no model of the bank clearly fits, and {leader.model} is the nearest"

    headline = f"{leader.model}, {percent(leader.probability)}"
    if analysis.decision is Decision.PARTIAL:
        return f"{headline} (partial: {analysis.answers} of {POOL_SIZE} answers)"
    return headline


def identity_view(conclusion: Conclusion) -> RenderableType:
    label = (f"Identity: {conclusion.state}.", f"bold {_IDENTITY_STYLES.get(conclusion.state, 'yellow')}")
    return Text.assemble(label, " ", printable(conclusion.sentence))


def _candidates(ranking: Sequence[Candidate], *, is_named: bool) -> Table:
    """Probabilities assume a model of the bank, so they would mislead beside `unknown`."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in ("Model", "Family"):
        table.add_column(column, overflow="fold")
    for column in ("Probability", "Similarity") if is_named else ("Similarity",):
        table.add_column(column, justify="right")

    for candidate in ranking[:CANDIDATES_SHOWN]:
        names = (Text(printable(name)) for name in (candidate.model, candidate.family))
        probability = [percent(candidate.probability)] if is_named else []
        table.add_row(*names, *probability, f"{candidate.similarity:.3f}")
    return table


def _notes(analysis: Analysis) -> Iterator[str]:
    if analysis.prediction:
        families = list(analysis.families.items())[:FAMILIES_SHOWN]
        yield "Families: " + ", ".join(f"{family} {percent(share)}" for family, share in families)

        label = "calibrated" if analysis.calibrated else "not calibrated"
        yield f"Probabilities are {label} ({analysis.scorer}), among the bank's models."

    if analysis.decision is Decision.UNSCORABLE and not analysis.skewed:
        yield "Every answer failed, was damaged, or had too few numbers."
    if analysis.screened:
        yield f"{answers(analysis.screened)} set aside: a count, a pattern or a random generator's output."
    if analysis.skewed:
        yield f"{answers(analysis.skewed)} skewed by the prompt, and set aside: only high numbers were used."
    if analysis.duplicates:
        yield duplicates_note(analysis.duplicates)


def damage_notes(damage: Mapping[Damage, int]) -> list[str]:
    return [f"Set aside as damaged: {answers(count)} that {kind.words}." for kind, count in damage.items()]


def duplicates_note(count: int) -> str:
    return (
        f"{answers(count)} repeated an earlier one, which is a sign of caching. Identical answers count once."
    )


def answers(count: int) -> str:
    return "1 answer" if count == 1 else f"{count} answers"
