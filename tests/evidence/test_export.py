from servedby.evidence.verify import verify
from servedby.store import journal, retention
from tests.support.rig import DAY, Rig, hourly


async def test_the_command_writes_a_private_archive_and_explains_what_it_cannot(tmp_path, provider):
    (tmp_path / "token").write_text("s3cret")
    token = {"SERVEDBY_ADMIN_TOKEN": "s3cret"}
    admin = {"listen": "127.0.0.1:0", "token_file": "token"}
    config = hourly(tmp_path, provider.url, target={"name": "verify"}, admin=admin)

    async with Rig(tmp_path, config) as rig:
        await rig.idle("verify")
        assert (await rig.call("GET", "/api/v1/targets/verify/evidence"))[0] == 401

        written = await rig.command("evidence", "verify", "--output", f"{tmp_path}/new/", env=token)
        (path,) = tmp_path.glob("new/evidence-verify-*.zip")
        assert path.name in written.stdout and path.stat().st_mode & 0o777 == 0o600
        assert verify(path).summary.subject.target == "verify"

        rig.clock.passed += 600
        empty = await rig.command("evidence", "verify", "--since", "5m", env=token)
        assert (empty.returncode, "no round in the last 5m" in empty.stderr) == (1, True)
        assert "give the archive" in (await rig.command("evidence", "verify")).stderr
        assert rig.app.database.error is None


async def test_a_pruned_journal_still_verifies_and_names_its_gap(tmp_path, provider, monkeypatch):
    for module in (journal, retention):
        monkeypatch.setattr(module, "SEGMENT_LENGTH", 2)

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        for _ in range(11):
            length = (await rig.next_round())["journal_length"]
        await retention.prune(rig.app.database, rig.clock.now(), DAY / 24, started_at=0)
        await rig.command("evidence", "flagship", "--since", "5200w", "-o", tmp_path / "pruned.zip")

    replay = verify(tmp_path / "pruned.zip").replay
    assert replay.trusted_states and replay.entries < length == replay.last.position + 1
