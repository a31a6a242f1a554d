"""Probing a server that a test has set up."""

from servedby.dialects.base import Api, RequestSettings
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS
from servedby.probes.endpoint import Endpoint
from servedby.probes.result import Limits
from servedby.probes.sender import Prober
from servedby.secret import Secret

KEY = "sk-marked-probe-key"
MODEL = "sim-aurora-pro"
CHALLENGE = BUILT_IN_WORDINGS[0].challenge(300)


def prober_for(url, *, api=Api.CHAT, stream=True, ca_file=None, proxy=None, **limits):
    endpoint = Endpoint(url=str(url), key=Secret(KEY), ca_file=ca_file, proxy=proxy)
    return Prober(endpoint, RequestSettings(api=api, model=MODEL, stream=stream), Limits(**limits))


async def probe(url, **options):
    async with prober_for(url, **options) as prober:
        [result] = await prober.round([CHALLENGE])
    return result
