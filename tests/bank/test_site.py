import asyncio
import hashlib
import json

import pytest

from servedby.bank import file
from servedby.bank import site as site_module
from servedby.bank.file import FileKind
from servedby.bank.site import fetch_site
from servedby.errors import UserError
from tests.support.site import Site, stream_files
from tests.support.small_bank import REFERENCE, STATISTICS, reference


async def fetch(site, **options):
    return await fetch_site(site.url, {FileKind.REFERENCE}, **options)


@pytest.mark.parametrize("older_shape", [False, True])
async def test_parts_are_joined_in_both_shapes_of_manifest(site, older_shape):
    site.publish({REFERENCE: reference(), "unused.json": b"{}"}, older_shape=older_shape, part_size=2048)
    progress = []
    [file] = await fetch(site, on_progress=lambda *report: progress.append(report))

    assert file.open().read() == reference()
    assert file.sha256 == hashlib.sha256(reference()).hexdigest()
    assert len(site.part_requests) > 10
    assert progress[-1] == (len(file.stream), None if older_shape else len(file.stream))


@pytest.mark.parametrize("manifest", ["manifest.json", "manifest.older-shape.json"])
async def test_the_corpus_site_gives_the_corpus_files(corpus, manifest):
    with Site() as site:
        site.paths = {f"chunks/{part.name}": part.read_bytes() for part in (corpus / "site/chunks").iterdir()}
        site.paths["manifest.json"] = (corpus / "site" / manifest).read_bytes()
        files = await fetch(site)

    assert [file.open().read() for file in files] == [
        (corpus / name).read_bytes() for name in (REFERENCE, STATISTICS)
    ]


@pytest.mark.parametrize("ending", ["", "/", "/manifest.json", "/?token=1"])
async def test_the_url_may_be_typed_in_several_ways(site, ending):
    assert len(await fetch_site(site.url.rstrip("/") + ending, ())) == 1


async def test_an_unchanged_file_is_not_fetched_again(site):
    files = await fetch(site)
    site.requests.clear()

    assert await fetch(site, known=files) == files
    assert site.requests == ["manifest.json"]


async def test_a_redeployment_in_mid_fetch_is_followed(site):
    site.on_request = lambda path: path.endswith(".1.zst") and site.publish({REFERENCE: reference(seed=1)})
    [file] = await fetch(site)

    assert file.open().read() == reference(seed=1)


async def test_a_site_that_never_settles_is_given_up_on(site):
    site.on_request = lambda path: (
        path.endswith(".zst") and site.publish({REFERENCE: b"%d" % len(site.requests)})
    )

    with pytest.raises(UserError, match="keeps changing"):
        await fetch(site)


async def test_a_mirror_may_lack_a_listed_file_unless_it_is_needed(site):
    site.publish({REFERENCE: reference(), STATISTICS: b"{}"})
    site.paths = {path: data for path, data in site.paths.items() if STATISTICS not in path}

    assert [file.kind for file in await fetch(site)] == [FileKind.REFERENCE]
    with pytest.raises(UserError, match=r"unified_bank\.json.*HTTP 404"):
        await fetch_site(site.url, {FileKind.STATISTICS})


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("down", "manifest.json: HTTP 503"),
        ("html", "manifest.json: not a bank's manifest"),
        ("corrupt", "unified_reference.jsonl: damaged"),
        ("truncated", "0.zst: the reply broke off"),
    ],
)
async def test_a_fault_is_named_without_the_urls_query(site, fault, cause):
    site.fault = fault

    with pytest.raises(UserError, match=cause) as caught:
        await fetch_site(site.url + "?token=marked", {FileKind.REFERENCE})
    assert "marked" not in str(caught.value)


@pytest.mark.parametrize(
    ("limit", "cause"), [("SILENCE_SECONDS", "timed out waiting"), ("DEADLINE_SECONDS", "not finished")]
)
async def test_a_stalled_site_is_given_up_on(site, monkeypatch, limit, cause):
    monkeypatch.setattr(site_module, limit, 0.3)
    site.fault = "stalled"

    with pytest.raises(UserError, match=cause):
        await asyncio.wait_for(fetch(site), 60)


@pytest.mark.parametrize(
    "part", ["../manifest.json", "/elsewhere", "{site}elsewhere", "{good}/../../x", "{good}?x"]
)
async def test_a_parts_name_cannot_leave_the_chunks_folder(site, part):
    good = json.loads(site.paths["manifest.json"])[REFERENCE]["parts"][0]
    site.paths["manifest.json"] = json.dumps({REFERENCE: [part.format(site=site.url, good=good)]}).encode()

    with pytest.raises(UserError, match="is not of the form"):
        await fetch(site)
    assert set(site.requests) == {"manifest.json"}


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MANIFEST_LIMIT", 100), ("PART_LIMIT", 1000), ("STREAM_LIMIT", 5000), ("MAX_PARTS", 2)],
)
@pytest.mark.parametrize("older_shape", [False, True])
async def test_a_download_past_a_limit_is_refused(site, monkeypatch, limit, value, older_shape):
    site.publish({REFERENCE: reference()}, older_shape=older_shape, part_size=4096)
    monkeypatch.setattr(site_module, limit, value)

    with pytest.raises(UserError, match=r"limit|expected 1 to 2"):
        await fetch(site)


async def test_a_small_stream_that_inflates_past_the_limit_is_refused(site):
    site.publish({"tokenizer_bank.json": bytes(file.SIZE_LIMITS[FileKind.TOKENIZERS] + 1)})

    with pytest.raises(UserError, match=r"tokenizer_bank\.json: larger than the limit of 16 MiB"):
        await fetch(site)


async def test_a_stream_that_is_not_zstd_is_refused(site):
    site.paths = stream_files({REFERENCE: b"plain text, though its digest is right"})

    with pytest.raises(UserError, match=r"unified_reference\.jsonl: damaged"):
        await fetch(site)
