"""Probing a server that a test has set up."""

from servedby.dialects.base import Api, RequestSettings
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import Limits
from servedby.probes.sender import Sender
from servedby.secret import Secret

KEY = "sk-marked-probe-key"
MODEL = "sim-aurora-pro"
CHALLENGE = BUILT_IN_WORDINGS[0].challenge(300)
PROBE = NumberProbe(CHALLENGE)


def sender_for(url, *, api=Api.CHAT, stream=True, ca_file=None, proxy=None, system_prompt=None, **limits):
    endpoint = Endpoint(url=str(url), key=Secret(KEY), ca_file=ca_file, proxy=proxy)
    return Sender(
        endpoint,
        RequestSettings(api=api, model=MODEL, stream=stream, system_prompt=system_prompt),
        Limits(**{"parallel": 3} | limits),
    )


async def probe(url, **options):
    async with sender_for(url, **options) as sender:
        [result] = await sender.send([PROBE])
    return result
