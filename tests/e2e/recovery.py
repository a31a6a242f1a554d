"""What every fault test expects once its fault is over."""

import os

# `make faults` runs the long forms.
IS_LONG = bool(os.environ.get("SERVEDBY_LONG_FAULTS"))


async def more_answers(proxy, name="flagship"):
    """Wait for two further answers, and return the target's document."""
    accepted = (await proxy.until(bool, name))["counters"]["probes"].get("accepted", 0)
    return await proxy.until(
        lambda target: target["counters"]["probes"].get("accepted", 0) >= accepted + 2, name
    )


async def assert_recovers_with_no_false_verdict(proxy, true_tickets=()):
    await more_answers(proxy)
    verdict = (await proxy.until_verdict(identity="match"))["verdict"]

    false_alarms = [each for each in verdict["alarms"] if each["kind"] not in true_tickets]
    assert (false_alarms, verdict["attribution_changes"]) == ([], 0), false_alarms
