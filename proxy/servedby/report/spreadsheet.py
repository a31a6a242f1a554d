"""The statement, and other tables, as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

from servedby.report.documents import Statement, StatementLine

ITEMS = ("new_input", "cached_input", "cache_write", "output", "estimated", "probes")
COLUMNS = (
    *("day", "upstream", "model", "currency", "requests"),
    *(f"{item}_{unit}" for item in ITEMS for unit in ("tokens", "cost")),
    *("cost", "stated_cost", "reasoning_tokens", "uncounted_requests"),
    *(f"disputed_{item}_{unit}" for item in ("padding", "lost_cache") for unit in ("tokens", "cost")),
    *(f"wrong_model_{unit}_{end}" for unit in ("requests", "cost") for end in ("least", "most")),
    "wrong_model_may_be_more",
)

_STARTS_A_FORMULA = tuple("=+-@")


def as_csv(statement: Statement, currency: str | None) -> str:
    return table(COLUMNS, (_row(line, currency) for line in statement.days))


def table(columns: Sequence[str], rows: Iterable[Iterable[str | float | None]]) -> str:
    """Every text is quoted, so that a spreadsheet that splits at semicolons keeps a name in one cell."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _row(line: StatementLine, currency: str | None) -> list[str | float | None]:
    disputed = line.disputed
    requests, cost = disputed.wrong_model_requests, disputed.wrong_model_cost
    return [
        *(line.day, line.upstream, line.model, currency, line.requests),
        *(value for name in ITEMS for value in (getattr(line, name).tokens, getattr(line, name).cost)),
        *(line.cost, line.stated_cost, line.reasoning_tokens, line.uncounted_requests),
        *(value for item in (disputed.padding, disputed.lost_cache) for value in (item.tokens, item.cost)),
        *(requests.least, requests.most),
        *((cost.least, cost.most) if cost else (None, None)),
        "yes" if (cost or requests).is_open else "no",
    ]


def _cell(value: str | float | None) -> str | float | None:
    """Apps and upstreams choose names and ids, and a spreadsheet would run one that reads as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_STARTS_A_FORMULA) else value
    return value and round(value, 6)
