"""Which numbers in an answer are values, and which belong to its layout: indices, labels and remarks."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

MOST_NUMBERS = 4_500  # The longest list that a challenge may ask for, with indices. It bounds the work.

# Indices rise by one step, except where the model slips or a remark holds a number.
SHARE_IN_STEP = 0.7
FEWEST_INDICES = 3
# With this many even steps or fewer, the numbers are indices only if they also start as indices do.
MOST_STEPS_BY_CHANCE = 4

# Beside words, fewer numbers in a row than this are part of a sentence: "from 1 to 355".
SHORTEST_ROW = 4
LONGEST_EXAMPLE = 12  # A short progression is part of a sentence too: "I avoided runs like 1, 2, 3, 4, 5".
# Words that stand beside more rows than this are layout, and not a remark: "Number 12 is 247".
MOST_REPEATS_OF_A_REMARK = 40
# A line break or mark that stands only once, with this many numbers on each side, may part two lists.
FEWEST_BESIDE_A_DIVIDER = 80

# A pattern that would remove more than this share of the numbers is matching the values, and not labels.
MOST_LABELS = 0.7
_LABELS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"(?<!\d)(\d++ ?[-\u2013\u2014~/] ?)?\d++[^\s\d,;:]{0,3} ?[:=]",  # Row 2: or 21-40:
        r"\(\d++( ?[-\u2013\u2014~/] ?\d++)?[^()\d\n]{0,20}\)",  # (40/300) or (20 numbers)
        r"\((?=[^()\n]{0,60}[^\W\d_])[^()\n]{1,60}\)",  # (300 numbers, 1-355)
        r"^[^\w\n]{0,4}\d++[-\u2013\u2014~]\d++(?!.*[-\u2013\u2014~]\d)",  # [21-40] before a row
        r"^[ *]*+\d++[.)](?=[ *]+\d)",  # An item of a Markdown list.
        r"(^#+| #| //) .{0,60}$",  # A heading or a comment.
        r"^.*+\n[ |:]*+-{3}[ :-]*+\|[ |:-]*+$",  # The head of a table.
    )
]

_PLAIN = re.compile(r"\[?\d{1,5}(, ?| )\d{1,5}(?:\1\d{1,5})*+\]?")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_MARKUP = re.compile(r"```\w*|\\[a-z]+")  # Markdown's fences and LaTeX's commands are not words.
_NUMBER = re.compile(r"\d+")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}")  # An image would hold millions of numbers.
_WORD = re.compile(r"[^\W\d_]+")


class Run(NamedTuple):
    """Values with no words, empty line or divider among them."""

    before: str  # The text that leads up to them.
    values: list[int]


class _Number(NamedTuple):
    value: int
    before: str  # The text between the previous number and this one.
    after: str


def find_runs(answer: str) -> list[Run]:
    """The values in order, in or out of range. A last run with no values may hold any closing remark."""
    if _PLAIN.fullmatch(answer):  # Most answers, of which a bank holds thousands.
        return [Run("", list(map(int, _NUMBER.findall(answer))))]

    text = _without_labels(_MARKUP.sub(" ", answer.translate(_FULL_WIDTH)))
    numbers = _numbers(text)
    indices = _indices(numbers)
    numbers = _with_dividers_as_empty_lines(numbers)
    rows = _rows(numbers)
    captions = [_words_beside(numbers[row[0]], numbers[row[-1]]) for row in rows]
    repeats = Counter(captions)
    labels = Counter(caption for caption, row in zip(captions, rows, strict=True) if len(row) >= SHORTEST_ROW)

    runs = [Run("", [])]
    remark = ""
    for row, caption in zip(rows, captions, strict=True):
        remark += numbers[row[0]].before
        values = [numbers[index].value for index in row if index not in indices]
        is_layout = not caption or repeats[caption] > MOST_REPEATS_OF_A_REMARK or labels[caption] > 1
        if values and (is_layout or not _fits_a_sentence(values)):
            if has_words(remark) or "\n\n" in remark:
                runs.append(Run(remark, []))
            runs[-1].values.extend(values)
            remark = ""

    return [*runs, Run(remark + (numbers[-1].after if numbers else text), [])]


def without_echoes(answer: str, request: str) -> str:
    """Remove each row of numbers that the request holds too, since an IP address would join the list."""

    def rows(numbers: list[str]) -> Iterator[tuple[str, ...]]:
        return zip(*(itertools.islice(numbers, start, None) for start in range(SHORTEST_ROW)), strict=False)

    given = list(rows(_NUMBER.findall(answer)))
    echoes = set(given).intersection(rows(_NUMBER.findall(_BASE64.sub("", request))))
    places = {at + step for at, row in enumerate(given) if row in echoes for step in range(SHORTEST_ROW)}
    place = itertools.count()
    return _NUMBER.sub(lambda number: "" if next(place) in places else number[0], answer)


def has_words(text: str) -> bool:
    return bool(_WORD.search(text))


def _fits_a_sentence(values: list[int]) -> bool:
    steps = {second - first for first, second in itertools.pairwise(values)}
    return len(values) < SHORTEST_ROW or (len(values) <= LONGEST_EXAMPLE and len(steps) == 1)


def _without_labels(text: str) -> str:
    """A label loses its digits and keeps its words."""
    gaps = _NUMBER.split(text, MOST_NUMBERS)
    total = len(gaps) - 1
    if total == MOST_NUMBERS:
        text = text[: len(text) - len(gaps[-1])]

    for label in _LABELS:
        shorter = label.sub(lambda match: _NUMBER.sub("", match[0]), text)
        if shorter != text and len(_NUMBER.findall(shorter)) >= (1 - MOST_LABELS) * total:
            text = shorter
    return text


def _numbers(text: str) -> list[_Number]:
    gaps = _NUMBER.split(text)
    # `int` refuses a run of thousands of digits, and five are enough to be out of range.
    values = (int(digits.lstrip("0")[:5] or 0) for digits in _NUMBER.findall(text))
    return list(map(_Number, values, gaps, gaps[1:]))


def _with_dividers_as_empty_lines(numbers: list[_Number]) -> list[_Number]:
    """A divider may be the end of a comment or a fence. A stray comma or space is a slip."""
    uses = Counter(number.before for number in numbers[1:])
    middle = {number.before for number in numbers[FEWEST_BESIDE_A_DIVIDER:-FEWEST_BESIDE_A_DIVIDER]}
    dividers = {gap for gap in middle if uses[gap] == 1 and gap.strip(", ") and not has_words(gap)}
    return [
        each._replace(before=each.before + "\n\n") if each.before in dividers else each for each in numbers
    ]


def _rows(numbers: list[_Number]) -> list[range]:
    """The places of numbers that stand together, with no word or line break among them."""
    breaks = {gap for gap in {number.before for number in numbers} if "\n" in gap or has_words(gap)}
    starts = [index for index, number in enumerate(numbers) if not index or number.before in breaks]
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(numbers)])))


def _words_beside(first: _Number, last: _Number) -> str:
    """The first word before a row on its line, or else the first after it, with a mark of its side."""
    if word := _WORD.search(first.before.rpartition("\n")[2]):
        return f"{word[0]} …"
    word = _WORD.search(last.after.partition("\n")[0])
    return f"… {word[0]}" if word else ""


def _indices(numbers: list[_Number]) -> set[int]:
    """Numbers that move in even steps, and stand in one column or beside the same mark.

    That finds them in any layout. They must have other numbers among them, or the model is just counting.
    """
    groups: defaultdict[object, list[int]] = defaultdict(list)
    column = 0
    for index, number in enumerate(numbers):
        column = 0 if "\n" in number.before else column
        for place in (column, (number.before, ""), ("", number.after)):
            groups[place].append(index)
        column += 1

    rising = [_in_step(group, numbers) for group in groups.values() if len(group) >= FEWEST_INDICES]
    candidates = set().union(*rising)
    others = list(itertools.accumulate(index not in candidates for index in range(len(numbers))))
    return set().union(
        *(group for group in rising if group and others[max(group)] - others[min(group)] >= len(group) / 2)
    )


def _in_step(group: list[int], numbers: list[_Number]) -> set[int]:
    steps = {pair: numbers[pair[1]].value - numbers[pair[0]].value for pair in itertools.pairwise(group)}
    [(step, times)] = Counter(steps.values()).most_common(1)
    if step == 0 or times < SHARE_IN_STEP * len(steps):
        return set()

    in_step = {index for pair in steps if steps[pair] == step for index in pair}
    if group[-2] in in_step and 0 < steps[group[-2], group[-1]] / step < 1:
        in_step.add(group[-1])  # The count after a last row that is not full.
    return in_step if times > MOST_STEPS_BY_CHANCE or numbers[min(in_step)].value in (0, 1, step) else set()
