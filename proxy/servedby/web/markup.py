"""The template environment, in which every value is text, and its ways of writing numbers and times."""

import functools
import re
from datetime import UTC, datetime
from importlib import resources

import jinja2

from servedby.config.values import Duration
from servedby.fingerprint.reading import NOT_MODEL, UNKNOWN

# Control characters, those that reorder the text around them, and halves of pairs that UTF-8 can't hold.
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
    return "".join((folder / name).read_text(encoding="utf-8") for name in ("style.css", "record.css"))


def moment(at: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(form)


def roughly(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def percent(share: float) -> str:
    """Never 0% or 100%, since no bank supports such certainty."""
    if share > 0.99:
        return ">99%"
    return "<1%" if share < 0.01 else f"{share:.0%}"


def amount(value: float, unit: str = "") -> str:
    if unit == "cost":
        return f"{value:,.2f}"
    return f"{value / 1e6:,.1f}".removesuffix(".0") + "M" if value >= 1e6 else f"{value:,.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def words(identifier: str) -> str:
    return identifier.replace("follow_up", "follow-up").replace("_", " ")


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
        amount=amount,
        counted=counted,
        model_name=model_name,
        duration=Duration,
        words=words,
    )
    return environment
