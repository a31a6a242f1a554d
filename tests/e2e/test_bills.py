"""A simulated agent's bill, through the real proxy."""

from servedby.dialects.base import Api
from servedby.simulator.agent import Agent
from tests.support.rig import Rig, hourly

MODEL = "claude-opus-4-5"
PRICE = {"input": 5, "output": 25, "cached_input": 0.5, "cache_write": 6.25}


async def test_cache_reads_billed_as_writes_are_a_ticket_with_their_cost_and_request_ids(tmp_path, provider):
    target = {"model": MODEL, "api": "messages", "price": PRICE}
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=target) | {"currency": "USD"}) as proxy:
        await proxy.settle()
        agent = Agent(Api.MESSAGES, MODEL)

        async def alarms_after(requests):
            await agent.run(f"{proxy.url}/v1", requests)
            await proxy.settle()
            return {each["kind"]: each for each in (await proxy.idle())["verdict"]["alarms"]}

        assert await alarms_after(12) == {}
        provider.switch(bills_reads_as_writes=True)
        alarms = await alarms_after(12)

    assert alarms.keys() == {"cache_misses"}
    assert "USD more than reading them" in alarms["cache_misses"]["summary"]
    assert all(
        row[0].startswith(("msg_", "req_")) and row[2] == 0 for row in alarms["cache_misses"]["proof"]["rows"]
    )
