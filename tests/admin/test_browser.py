"""The status page and the evidence report, in Chromium."""

import zipfile
from random import Random
from string import ascii_uppercase
from types import SimpleNamespace

from aiohttp import web
from msgspec.structs import replace
from playwright.async_api import expect

from servedby.admin import pages, runbooks
from servedby.detectors.alert import Alert, Proof, Severity
from servedby.detectors.table import DETECTORS
from servedby.web.markup import render, stylesheet
from tests.admin.views import NOW, WELL, document, page_of, view_of
from tests.support.browser import chromium, needs_chromium
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, simulated_bank
from tests.support.small_bank import fresh_answers

pytestmark = needs_chromium
expect.set_options(timeout=60_000)

HOSTILE = "</title></svg></pre>\"'><img id=planted src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
LONG_WORD = "".join(Random(0).choices(ascii_uppercase, k=500))  # A repeated letter counts as damage.
PHONE = {"width": 360, "height": 740}
FITS = "document.documentElement.scrollWidth <= innerWidth"
SPILLS = "all => all.map(each => each.scrollWidth > each.clientWidth)"

# Each way in which a page can reach another origin. It returns whatever it managed to read.
CALLS = """async ([admin, target]) => {
    const read = [];
    const body = JSON.stringify({reason: "planted", duration: "1h"});
    for (const mode of ["cors", "no-cors"]) {
        for (const path of [`${target}/probe`, `${target}/accept`, `${target}/suspension`, "/api/v1/reload"])
            await fetch(admin + path, {method: "POST", mode, body, credentials: "include"}).catch(() => {});
        for (const path of [`${target}/rounds`, `${target}/evidence`, "/targets/flagship"])
            await fetch(admin + path, {mode, credentials: "include"})
                .then(reply => reply.text()).then(text => text && read.push(path), () => {});
    }

    const frame = document.body.appendChild(document.createElement("iframe"));
    await new Promise(loaded => { frame.onload = loaded; frame.src = admin + "/targets/flagship"; });
    return read;
}"""


def watch(page):
    """Collects what should never happen: a dialog, a blocked or failed load, a script's error."""
    trouble = []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    return trouble


async def test_an_operator_finds_the_way_from_the_overview_to_the_answers(tmp_path, provider, monkeypatch):
    monkeypatch.setattr(pages, "RELOAD_SECONDS", 3600)  # Not between two steps, on a slow machine.
    monkeypatch.setattr(pages, "EVENTS_A_PAGE", 2)
    monkeypatch.setattr(pages, "ROUNDS_A_PAGE", 2)
    (tmp_path / "token").write_text("s3cret")
    admin = {"listen": "127.0.0.1:0", "token_file": "token"}
    config = hourly(tmp_path, provider.url, target={"name": "main/flagship"}, admin=admin)

    async with Rig(tmp_path, config) as rig, chromium() as browser:
        await rig.idle("main/flagship")
        provider.swap(IMPOSTOR)
        await rig.next_round("main/flagship")

        page = await browser.new_page(http_credentials={"username": "me", "password": "s3cret"})
        trouble = watch(page)
        await page.goto(rig.admin)
        await page.get_by_role("link", name="main/flagship").click()
        await expect(page.locator(".sentence")).to_contain_text(f"the answers look like {IMPOSTOR}")
        await expect(page.get_by_role("img", name="Identity of probes:")).to_be_visible()
        await expect(page.locator("#fingerprint path.line")).to_have_count(2)
        assert await page.locator(".round").count() == 0

        await page.get_by_role("link", name="1y").click()
        newest = await page.locator("#events").inner_text()
        await page.get_by_role("link", name="Older events").click()
        await expect(page.get_by_role("link", name="Newest events")).to_be_visible()
        await expect(page.locator("[aria-current]")).to_have_text("1y")
        assert await page.locator("#events").inner_text() != newest

        await page.get_by_role("link", name="Sign in").click()
        await page.get_by_role("link", name="Older rounds").click()
        await expect(page.get_by_role("link", name="Newest rounds")).to_be_visible()
        await page.locator(".round summary").first.click()
        await expect(page.locator(".round pre").first).to_be_visible()

        async with page.expect_download() as started:
            await page.get_by_role("link", name="Download").click()
        download = await started.value
        assert download.suggested_filename.startswith("evidence-main-flagship-")
        assert zipfile.is_zipfile(await download.path())

        await page.get_by_role("link", name="Targets").click()
        await expect(page).to_have_title("1 of 1 target needs attention · servedby")
        assert trouble == []


async def test_a_targets_page_reloads_also_at_an_anchor(tmp_path, provider, monkeypatch):
    monkeypatch.setattr(pages, "RELOAD_SECONDS", 1)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig, chromium() as browser:
        await rig.idle()
        page = await browser.new_page()
        await page.goto(f"{rig.admin}/targets/flagship?since=24h#timeline")
        await rig.call("POST", "/api/v1/targets/flagship/block", json={"duration": "1h"})
        await expect(page.locator(".lead")).to_contain_text("Blocked by hand until")
        assert page.url == f"{rig.admin}/targets/flagship?since=24h"


async def test_labels_stay_clear_of_their_sentences_in_a_wide_font_and_ratings_fit_a_phone():
    alerts = tuple(Alert(kind, Severity.PAGE, NOW, summary="A sentence.") for kind in DETECTORS)
    scores = SimpleNamespace(mean=3.84, interval=(3.2, 4.4), count=1250)
    found = SimpleNamespace(attribution=MODEL, identity="mismatch", drift="learning", scores=scores)
    rated = SimpleNamespace(
        target="flagship", model=MODEL, upstream="main", scores=scores, fingerprints=[found]
    )
    ratings = SimpleNamespace(models=[rated], overall=scores)

    async with chromium() as browser:
        page = await browser.new_page()
        await page.set_content(page_of(document(view_of(replace(WELL, alerts=alerts)))))
        await page.add_style_tag(
            content=stylesheet() + "body { font-family: monospace; letter-spacing: 3px }"
        )
        assert await page.locator("#alarms li > .state").evaluate_all(SPILLS) == [False] * len(alerts)

        await page.set_viewport_size(PHONE)
        await page.set_content(render("servedby.admin", "ratings.html", ratings=ratings))
        await page.add_style_tag(content=stylesheet())
        assert not any(await page.locator("#ratings, #ratings td").evaluate_all(SPILLS))
        assert (await page.locator("#ratings td").first.bounding_box())["width"] > PHONE["width"] / 2


async def test_a_long_proof_shows_its_latest_rows_and_the_advice_and_is_printed_whole():
    proof = Proof(("Reads as", "Kind"), (("claude-opus-4-8", "a long kind of request " * 8),) * 20)
    alert = Alert("other_route", Severity.TICKET, NOW, summary="A sentence.", proof=proof)
    scrolls = "each => each.scrollHeight > each.clientHeight"

    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1000, "height": 720})
        await page.set_content(page_of(document(view_of(replace(WELL, alerts=(alert,))))))
        await page.add_style_tag(content=stylesheet())
        await expect(page.get_by_text("What to do")).to_be_in_viewport(timeout=1000)
        for seen in (page.locator(".proof th").first, page.locator(".proof td").last):
            await expect(seen).to_be_in_viewport(timeout=1000)
        assert await page.locator(".proof bdi").first.evaluate("each => each.getClientRects().length") == 1

        await page.set_viewport_size({"width": 720, "height": 1000})  # As wide as a sheet of paper.
        await page.emulate_media(media="print")
        assert not await page.locator(".proof").evaluate(scrolls)


async def test_the_runbooks_tables_become_lists_on_a_phone():
    values = {"root": "./", "status": None, "address": "", "sections": runbooks._sections()}
    async with chromium() as browser:
        page = await browser.new_page(viewport=PHONE)
        await page.set_content(render("servedby.admin", "runbooks.html", **values))
        await page.add_style_tag(content=stylesheet())

        widths = await page.locator("td").evaluate_all("all => all.map(each => each.offsetWidth)")
        assert min(widths) > PHONE["width"] * 0.75
        assert await page.get_by_text("A gateway's cache").get_attribute("data-label") == "Harmless cause"


async def test_hostile_text_stays_text_and_fits_a_phone_on_every_page(tmp_path, provider):
    name, claim = HOSTILE + "/../?#" + "W" * 80, HOSTILE + "\u202egnp.exe"
    renamed = HOSTILE.replace('"', '\\"').encode()
    (tmp_path / "unified_reference.jsonl").write_bytes(simulated_bank().replace(MODEL.encode(), renamed))
    provider.switch(claimed_model=claim)
    provider.replay(f"{HOSTILE} {list(numbers)} {LONG_WORD}" for numbers in fresh_answers(MODEL, 30))

    config = hourly(tmp_path, provider.url, target={"name": name, "expect": HOSTILE})
    async with Rig(tmp_path, config) as rig, chromium() as browser:
        path = pages.target_path(name)
        await rig.idle(path.removeprefix("targets/"))
        await rig.call("POST", f"/api/v1/{path}/accept", json={"reason": claim})
        await rig.command("evidence", name, "--output", tmp_path / "evidence.zip")
        with zipfile.ZipFile(tmp_path / "evidence.zip") as archive:
            archive.extract("report.html", tmp_path)

        page = await browser.new_page(viewport=PHONE, color_scheme="dark", extra_http_headers=rig.operator)
        trouble = watch(page)
        for url in (rig.admin, f"{rig.admin}/{path}", (tmp_path / "report.html").as_uri()):
            await page.goto(url)
            await page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            text = await page.locator("main").inner_text()

            assert name in text and text.count(HOSTILE) > 1 and "\u202e" not in text
            assert await page.locator("#planted, script").count() == 0
            assert await page.evaluate(FITS), url
        assert trouble == []
        assert (await page.locator(".citations td").last.bounding_box())["width"] > PHONE["width"] / 2

        await page.goto(f"{rig.admin}/report")
        await page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert await page.locator(".statement").evaluate_all(SPILLS) == [False, False]
        assert await page.locator("#planted, script").count() == 0 and await page.evaluate(FITS)


async def test_another_sites_page_can_neither_act_nor_read_answers(tmp_path, provider, aiohttp_server):
    async def other_page(_request):
        return web.Response(text="<body><form method=post></form>", content_type="text/html")

    other_site = web.Application()
    other_site.router.add_get("/", other_page)
    server = await aiohttp_server(other_site)

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig, chromium() as browser:
        before = await rig.idle()
        rig.write(rig.config | {"targets": []})  # A reload would show.
        page = await browser.new_page(extra_http_headers=rig.operator)  # As if the operator had signed in.

        # The same host at another port, and then another host.
        for host in ("127.0.0.1", "localhost"):
            await page.goto(f"http://{host}:{server.port}/")
            assert await page.evaluate(CALLS, [rig.admin, "/api/v1/targets/flagship"]) == []
            assert not any(frame.url.startswith(rig.admin) for frame in page.frames)

            async with page.expect_response("**/probe") as submitted:
                submit = "url => Object.assign(document.forms[0], {action: url}).submit()"
                await page.evaluate(submit, f"{rig.admin}/api/v1/targets/flagship/probe")
            assert (await submitted.value).status == 403
            await page.wait_for_url("**/probe")

        after = await rig.target()
        for field in ("journal_length", "round_requested", "guard"):
            assert after[field] == before[field]
