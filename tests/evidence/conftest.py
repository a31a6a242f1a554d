import asyncio
import hashlib
import io
import json
import zipfile

import aiohttp
import pytest

from servedby.evidence import verify
from servedby.simulator.provider import Provider
from servedby.store import journal
from tests.support import small_bank
from tests.support.rig import Rig, hourly

APP_KEY, APP_PROMPT, HEADER_KEY = "sk-app-51c2e8", "a prompt of an app's own", "gateway-key-90ab"
SEGMENT_LENGTH = 4  # So that a short history has several segments.


class Members(dict):
    """An archive's contents, to change and to pack again."""

    @classmethod
    def of(cls, data):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return cls({name: archive.read(name) for name in archive.namelist()})

    def edit(self, name, change):
        document = json.loads(self[name])
        change(document)
        self[name] = json.dumps(document).encode()

    def reseal(self):
        """Do as a forger would, and make the manifest match."""
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in self.items()}
        del digests["manifest.json"]
        self.edit("manifest.json", lambda manifest: manifest.update(sha256=digests))
        return self

    def save(self, path, compression=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
            for name, data in self.items():
                archive.writestr(name, data)
        return path


async def _live_through_a_swap(folder):
    bank = folder / "unified_reference.jsonl"
    bank.write_bytes(small_bank.reference())

    async with Provider() as provider:
        config = hourly(folder, provider.url, target={"headers": {"x-gateway-key": HEADER_KEY}})
        async with Rig(folder, config) as rig:
            await rig.idle()
            await rig.chat(APP_PROMPT, key=APP_KEY)
            for _ in range(5):
                await rig.next_round()

            bank.write_bytes(small_bank.reference(seed=1))
            length = (await rig.idle())["journal_length"]
            rig.write(config | {"bank": {"source": str(bank), "refresh": "1s"}})
            await rig.app.reload()
            await rig.until(lambda target: target["journal_length"] > length)

            provider.swap("sim-basalt-large")
            provider.fault("refusal", times=1)
            await rig.next_round()
            await rig.next_round()
            await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
            await rig.next_round()

            archives = {}
            for since in ("7d", "10m"):
                url = f"{rig.admin}/api/v1/targets/flagship/evidence?since={since}"
                async with aiohttp.request("GET", url, headers=rig.operator, raise_for_status=True) as reply:
                    archives[since] = await reply.read()
            return archives


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    """By period: of a target that saw a new bank, a swap, a failed probe and an acceptance."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "SEGMENT_LENGTH", SEGMENT_LENGTH)
        return asyncio.run(_live_through_a_swap(tmp_path_factory.mktemp("evidence")))


@pytest.fixture
def members(archives):
    return Members.of(archives["7d"])


@pytest.fixture
def check(tmp_path):
    return lambda members: verify.verify(members.save(tmp_path / "evidence.zip"))
