import asyncio
import time

from aiohttp import web

from servedby.blind.budget import RESERVED_TOKENS
from servedby.config.schema import Blind, BlindBudget
from servedby.store import blind as store
from servedby.store import spending
from tests.blind.conftest import PATHS, question
from tests.support.waiting import eventually


def counted(front):
    return {**front.blind.spending.requests, **front.blind.spending.tokens}


async def test_reported_tokens_are_counted_and_the_cap_holds_across_a_restart(front, upstream):
    front.budget = {"tokens_per_day": 50}
    front.reload()
    assert [(await front.ask(api)).status for api in ("chat", "messages", "responses", "chat")] == [
        200
    ] * 3 + [403]
    assert counted(front) == {"sent": 3, "refused": 1, "input": 33, "output": 21}

    await front.stop()
    await front.start()
    refused = await front.ask()

    assert (refused.status, refused.json["error"]["code"], len(upstream.received)) == (403, "budget_spent", 3)
    assert "raise blind.budget.tokens_per_day" in refused.text
    assert await front.database.read(spending.last_day, time.time(), None) == {}, (
        "the probes' budget is apart"
    )


async def test_a_refused_request_costs_no_tokens_and_an_abandoned_one_its_estimate(front, upstream):
    upstream.answer = lambda: web.Response(status=500)
    await front.ask()
    assert await front.database.read(store.last_day, time.time()) == (1, 0)

    upstream.answer, upstream.edit = None, lambda events: [*events[:2], asyncio.Event()]
    async with front.open("POST", PATHS["chat"], json=question(stream=True)) as reply:
        await reply.content.readany()
    await eventually(lambda: counted(front)["output"] == RESERVED_TOKENS)


def test_there_is_a_cap_by_default():
    assert Blind().budget == BlindBudget(requests_per_day=1000, tokens_per_day=1_000_000)
