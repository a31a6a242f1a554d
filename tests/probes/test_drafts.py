"""An honest model whose reasoning has no opening tag, and holds a draft that we stop early."""

import numpy as np
import pytest

from servedby.simulator.models import MODELS
from tests.support.rig import Rig, hourly
from tests.support.serving import MODEL

DRAFT = ", ".join(str(1 + index % 355) for index in range(5 * 330))


def drafted(count):
    rng, model = np.random.default_rng(0), MODELS[MODEL]
    return [f"{DRAFT}</think>{', '.join(map(str, model.answer(330, rng)))}" for _ in range(count)]


@pytest.mark.parametrize("has_honest_past", [True, False])
async def test_a_long_draft_is_stopped_once_and_accuses_nobody(tmp_path, provider, has_honest_past):
    if not has_honest_past:
        provider.replay(drafted(200))
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        seen = [await rig.idle()]
        provider.replay(drafted(400)[200:])
        seen += [await rig.next_round() for _ in range(3)]
        rounds = (await rig.get("/api/v1/targets/flagship/rounds?limit=50"))["items"]

    assert sum(probe["stopped_early"] for each in rounds for probe in each["cause"].get("probes", ())) == 1
    assert [target["verdict"]["alarms"] for target in seen] == [[]] * len(seen)
    assert seen[-1]["verdict"]["attribution"] == MODEL
