"""The template environment, in which every value is text, and its ways of writing numbers and times."""

import functools
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources

import jinja2

from servedby.config.values import Duration
from servedby.fingerprint.reading import NOT_MODEL, UNKNOWN
from servedby.units import DAY, HOUR, MINUTE

# These match control characters, marks that reorder the text around them, and lone surrogates.
_DECEPTIVE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# The latest answers are read together, so a mix of two known models is unknown too.
_NAMELESS = {UNKNOWN: "unknown or mixed", NOT_MODEL: "no language model"}


def render(package: str, template: str, **values: object) -> str:
    """Render one of a package's templates, which may use the shared ones."""
    text = _environment(package).get_template(template).render(values)
    return _DECEPTIVE.sub("\N{REPLACEMENT CHARACTER}", text)


@functools.cache
def stylesheet() -> str:
    folder = resources.files(__package__) / "templates"
    return "".join((folder / name).read_text(encoding="utf-8") for name in ("style.css", "report.css"))


def moment(at: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(form)


def roughly(seconds: float) -> str:
    """Write a duration in the largest unit of which it has at least two."""
    for unit, length in (("days", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def percent(share: float) -> str:
    """Write a probability. It is never 0% or 100%, since no bank supports such certainty."""
    if share > 0.99:
        return ">99%"
    return "<1%" if share < 0.01 else f"{share:.0%}"


def part(share: float) -> str:
    """A measured share. It is rounded down, so that it never seems to reach a threshold that it misses."""
    return "under 1%" if 0 < share < 0.01 else f"{math.floor(round(100 * share, 6))}%"


def amount(value: float) -> str:
    return f"{value / 1e6:,.1f}".removesuffix(".0") + "M" if value >= 1e6 else f"{value:,.0f}"


def exactly(count: int) -> str:
    """Write a count in full, for a reader who compares it with an invoice."""
    return f"{count:,}"


def money(value: float, currency: str | None = None) -> str:
    """A small sum gets more digits, so that it does not read as nothing."""
    digits = 4 if 0 < abs(value) < 0.1 else 2
    return f"{value:,.{digits}f} {currency or ''}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def words(identifier: str) -> str:
    return identifier.replace("follow_up", "follow-up").replace("_", " ")


def or_twins(twins: Sequence[str]) -> str:
    """The words that follow the name of a model that has twins."""
    return f"or its twin{'s' * (len(twins) > 1)} {' and '.join(twins)}"


def model_name(attribution: str) -> str:
    return _NAMELESS.get(attribution, attribution)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        moment=moment,
        roughly=roughly,
        percent=percent,
        part=part,
        amount=amount,
        exactly=exactly,
        money=money,
        counted=counted,
        model_name=model_name,
        duration=Duration,
        words=words,
        or_twins=or_twins,
    )
    return environment
