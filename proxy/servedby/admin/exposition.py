"""Writes metrics in Prometheus's text format.

A scrape of 1,000 targets has some 70,000 samples. prometheus_client builds a dictionary for each and sorts
it, which takes several times as long as filling in one template for a whole family.
"""

import functools
from collections.abc import Iterable, Sequence

# The values of a sample's labels, and its own value. None leaves the sample out.
Sample = tuple[Sequence[str], float | None]


def family(name: str, help_text: str, labels: tuple[str, ...], samples: Iterable[Sample]) -> str:
    """A counter if the name ends in ``_total``, and otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    return header(name, help_text, kind) + lines(name, labels, samples)


def header(name: str, help_text: str, kind: str) -> str:
    return f"# HELP servedby_{name} {help_text}\n# TYPE servedby_{name} {kind}\n"


def lines(name: str, labels: tuple[str, ...], samples: Iterable[Sample]) -> str:
    line = _template(name, labels).format
    return "".join(
        [line(float(value), *map(_escaped, values)) for values, value in samples if value is not None]
    )


@functools.cache
def _template(name: str, labels: tuple[str, ...]) -> str:
    """Its first field is the value. Labels are in alphabetical order, as prometheus_client has them."""
    pairs = ",".join(f'{label}="{{{labels.index(label) + 1}}}"' for label in sorted(labels))
    series = "{{" + pairs + "}}" if labels else ""
    return f"servedby_{name}{series} {{0}}\n"


@functools.lru_cache(maxsize=8192)
def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
