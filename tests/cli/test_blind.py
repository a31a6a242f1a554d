import json
import subprocess
import sys

from servedby.simulator.provider import GREETING
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

TOKEN = "blind-token-51c2"


async def blind(rig, *arguments, stdin="", token=TOKEN, status=0):
    """What the command shows a person, on both of its streams."""
    result = await rig.command("blind", *arguments, stdin=stdin, env={"SERVEDBY_BLIND_TOKEN": token})
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


async def test_a_person_compares_two_models_and_the_ratings_show_everywhere(tmp_path, provider):
    (tmp_path / "token").write_text(TOKEN)
    config = hourly(tmp_path, provider.url, blind={"token_file": "token"})
    config["targets"].append({"name": "<b>rival", "model": IMPOSTOR, "api": "messages"})

    def chats():
        return [each.body for each in provider.received if each.body["messages"][0]["content"] == "Hé"]

    async with Rig(tmp_path, config) as rig:
        await rig.idle()
        await rig.next_round()
        verdict = (await rig.until_verdict(attribution=MODEL))["verdict"]

        lines = "\ufeff/rate 3\r\nHé\r\n\r\nMore\r\n/rate 6\n/rat\n"
        lines += "/rate 4 [red]\x1b[2Jwordy\n/another-model\n/rate 2\n"
        shown = await blind(rig, "chat", "--url", f"{rig.url}/v1/", stdin=lines)

        assert shown.count(GREETING) == 3 and "sim-" not in shown
        for warning in ("before you rate it", "a whole number from 1 to 5", "no command /rat"):
            assert warning in shown
        first, second, replayed = chats()
        assert [len(body["messages"]) for body in chats()] == [1, 3, 1]
        assert first["model"] == second["model"] != replayed["model"]

        ratings = json.loads(await blind(rig, "ratings", "--admin", rig.admin, "--json"))
        rows = {each["model"]: each for each in ratings["models"]}
        means = {model: row["scores"]["mean"] for model, row in rows.items()}
        assert (means, ratings["overall"]["mean"]) == ({first["model"]: 4, replayed["model"]: 2}, 3)
        (found,) = rows[MODEL]["fingerprints"]
        assert (found["attribution"], found["identity"]) == (MODEL, verdict["identity"])

        table = await blind(rig, "ratings", "--notes")
        assert "3.00" in table and "[red]\N{REPLACEMENT CHARACTER}[2Jwordy" in table
        page = await rig.get("/")
        assert "Blind ratings" in page and "4.00" in page and "<b>rival" not in page and "wordy" not in page
        assert (await rig.call("GET", "/api/v1/blind/notes", headers={}))[0] == 401

        rig.write(config | {"blind": {"token_file": "token", "pool": ["flagship"]}})
        await rig.app.reload()
        shown = await blind(rig, "chat", "--url", rig.url, stdin="Hé\n/another-model\nMore\n/ratings\n")
        assert "no other model; staying with this one" in shown and "Overall" in shown
        assert len(chats()[-1]["messages"]) == 3

        refusal = await blind(rig, "chat", "--url", rig.url, token="wrong", status=1)
        assert "need the blind access token" in refusal
        assert "is it the traffic port" in await blind(rig, "chat", "--url", rig.admin, status=1)


def test_the_proxy_loads_no_blind_code_until_it_is_configured():
    check = "import sys, servedby.app; sys.exit('servedby.blind' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
