import html
import re

from servedby.store.database import StoreError
from tests.support.rig import DAY, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL


async def text_of(rig, path):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", await rig.get(path))).split())


async def test_the_page_says_what_the_api_says_from_a_swap_to_its_acceptance(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"on_mismatch": "block"})) as rig:
        assert (await rig.idle())["condition"] == "match"
        await rig.chat()
        overview = await text_of(rig, "/")
        assert "No target needs attention" in overview and "a key other than the probes'" in overview

        provider.swap(IMPOSTOR)
        await rig.next_round()
        target = await rig.next_round()
        overview, page = await text_of(rig, "/"), await text_of(rig, "/targets/flagship")

        assert target["condition"] == "page"
        assert "1 of 1 target needs attention" in overview
        for text in (overview, page):
            assert target["summary"] in text and "The guard is refusing" in text
        for alarm in target["verdict"]["alarms"]:
            assert alarm["summary"] in page
        assert [step["command"].split()[1] for step in target["advice"] if step["command"] in page] == [
            "evidence",
            "accept",
        ]

        await rig.call("POST", "/api/v1/targets/flagship/suspension", json={"duration": "30m"})
        assert "suspended for another 30 min" in await text_of(rig, "/")

        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
        assert (await rig.idle())["condition"] == "accepted"
        assert "Accepted: agreed" in await text_of(rig, "/targets/flagship")


async def test_targets_come_in_pages_with_the_urgent_ones_first(tmp_path, provider):
    provider.fault("unauthorized", model=IMPOSTOR)
    targets = [{"name": "a", "model": MODEL}, {"name": "b", "model": "sim-dune-max"}]
    config = hourly(tmp_path, provider.url, targets=[*targets, {"name": "c", "model": IMPOSTOR}])
    async with Rig(tmp_path, config) as rig:
        await rig.next_round("c")
        await rig.idle("a"), await rig.idle("b")

        async def names(query):
            return re.findall(r'href="\./targets/(\w)"', await rig.get(f"/?limit=2{query}"))

        assert (await names(""), await names("&cursor=2"), await names("&cursor=9")) == (
            ["c", "a"],
            ["b"],
            [],
        )
        assert (await rig.get("/api/v1/status"))["conditions"] == {"match": 2, "ticket": 1}
        assert "servedby probe c" in await text_of(rig, "/targets/c")


async def test_with_no_targets_the_page_shows_faults_and_what_could_be_audited(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, targets=[])) as rig:
        await rig.chat()
        rig.write(rig.config | {"retentoin": "1d"})
        await rig.call("POST", "/api/v1/reload")
        await rig.app.board.loaded.wait()
        text = await text_of(rig, "/")

    for expected in ("No targets are audited", f"model: {MODEL}", "Reload failed"):
        assert expected in text


async def test_a_target_has_a_page_with_no_bank_and_no_answer(tmp_path, provider):
    provider.fault("html")
    async with Rig(
        tmp_path, hourly(tmp_path, provider.url, bank={"source": f"{provider.url}/nothing/"})
    ) as rig:
        assert "No answers yet" in await text_of(rig, "/targets/flagship")

        provider.reset()
        await rig.next_round()
        text = await text_of(rig, "/targets/flagship")
        assert "no bank to read it by" in text and "Bank missing" in text
        assert (await rig.command("evidence", "flagship", "-o", tmp_path / "e.zip")).returncode == 0
        assert "with 0 banks" in (await rig.command("evidence", "verify", tmp_path / "e.zip")).stdout


async def test_the_verdict_outlasts_the_database_and_bad_addresses_are_explained(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        for path, status, cause in [
            ("/targets/flagshp", 404, "did you mean"),
            ("/targets/flagship?since=<soon>", 400, "&lt;soon&gt;"),
            ("/targets/flagship?older=events&cursor=-1", 400, "cursor"),
        ]:
            got, body = await rig.call("GET", path)
            assert (got, cause in body) == (status, True)

        async def fail(*_):
            raise StoreError("the database failed: gone")

        rig.app.database.read = rig.app.database.write = fail
        text = await text_of(rig, "/targets/flagship")
        assert f"Served by {MODEL}" in text and "No history" in text

        rig.clock.passed += DAY
        assert "Out of date" in await text_of(rig, "/")
        assert "was match" in await text_of(rig, "/targets/flagship")
