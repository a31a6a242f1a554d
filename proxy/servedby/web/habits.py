"""The numbers that a target picks, against those that the expected model picks, as coordinates."""

from collections.abc import Callable, Sequence

import msgspec

from servedby.web.axis import Tick

BIN = 5  # A day's answers hold too few of each value for single ones to show anything but noise.
HEADROOM = 1.15  # For the scale's label.
BAR_SHARE = 0.76  # Of a bin's width.


class HabitPlot(msgspec.Struct, frozen=True):
    """Both paths run from 0 to 100 in each direction."""

    title: str
    observed: str
    expected: str | None
    ticks: list[Tick]
    highest: float


def habits(observed: Sequence[float], expected: Sequence[float] | None) -> list[HabitPlot]:
    """Each sequence holds the share of every value, from 1 up."""
    by_value = [Tick(round(100 * value / len(observed), 2), str(value)) for value in range(50, 301, 50)]
    by_digit = [Tick(10 * digit + 5, str(digit)) for digit in range(10)]
    return [
        _histogram(f"By value, in groups of {BIN}", _in_bins, by_value, observed, expected),
        _histogram("By last digit", _by_last_digit, by_digit, observed, expected),
    ]


def _in_bins(shares: Sequence[float]) -> list[float]:
    return [sum(shares[start : start + BIN]) for start in range(0, len(shares), BIN)]


def _by_last_digit(shares: Sequence[float]) -> list[float]:
    return [sum(shares[(digit - 1) % 10 :: 10]) for digit in range(10)]


def _histogram(
    title: str,
    group: Callable[[Sequence[float]], list[float]],
    ticks: list[Tick],
    observed: Sequence[float],
    expected: Sequence[float] | None,
) -> HabitPlot:
    bars, steps = group(observed), group(expected) if expected else []
    highest = HEADROOM * max(*bars, *steps) or 1
    width = 100 / len(bars)

    def top(share: float) -> str:
        return f"{100 * (1 - share / highest):.1f}"

    inset = width * (1 - BAR_SHARE) / 2
    filled = "".join(
        f"M{index * width + inset:.2f} 100V{top(share)}h{width * BAR_SHARE:.2f}V100z"
        for index, share in enumerate(bars)
    )
    line = "".join(f"V{top(share)}H{(index + 1) * width:.2f}" for index, share in enumerate(steps))
    return HabitPlot(title, filled, f"M0 {top(steps[0])}{line}" if steps else None, ticks, highest)
