"""What blind requests spend of the probes' keys. It has a cap of its own, apart from the probes' budgets."""

import contextlib
from collections import Counter

from sqlalchemy import Connection

from servedby.blind.refusal import Refusal
from servedby.config.schema import BlindBudget
from servedby.store import blind as store
from servedby.store.database import Database, StoreError

# Charged for each request until its usage is known, so that requests in flight count too.
RESERVED_TOKENS = 4096


def reserve(connection: Connection, budget: BlindBudget, tokens: int, now: float) -> None:
    """Charge a request before it is sent, or raise Refusal. The one that crosses the cap is the last."""
    store.lock(connection)
    requests, spent = store.last_day(connection, now)
    for key, cap, used in (
        ("requests_per_day", budget.requests_per_day, requests),
        ("tokens_per_day", budget.tokens_per_day, spent),
    ):
        if cap is not None and used >= cap:
            # SDKs would retry a 429.
            message = f"blind tests have used their {cap:,} {key.partition('_')[0]} for 24 hours"
            raise Refusal(403, "budget_spent", f"{message}; wait, or raise blind.budget.{key}")
    store.charge(connection, now, 1, tokens)


class BlindSpending:
    """This process's counts. They have no label for the target, which would give the hidden model away."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.requests = Counter(sent=0, refused=0)
        self.tokens = Counter(input=0, output=0)

    async def settle(self, at: float, reserved: int, input_tokens: int, output_tokens: int) -> None:
        self.tokens.update(input=input_tokens, output=output_tokens)
        with contextlib.suppress(StoreError):  # The reservation then stands.
            await self._database.write(store.charge, at, 0, input_tokens + output_tokens - reserved)
