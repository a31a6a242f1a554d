"""How often `check --agent` fails the right rows of its scorecard. The provider is simulated.

python -m benchmarks.scorecard_figures [RUNS]
"""

import asyncio
import json
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typer.testing import CliRunner

from benchmarks.figure import Figure, print_table
from servedby.cli.main import app
from servedby.simulator.bank import reference_file
from servedby.simulator.models import STAND_INS
from servedby.simulator.provider import Provider

RUNS = 8
CLAUDE, GPT, GEMINI = "claude-opus-4-8", "gpt-6-sol", "gemini-3-flash"
HAIKU, LUNA = "claude-haiku-4-5", "gpt-6-luna"
TWO_HOSTS = {"hosts": {"vendor": 1, "cloud": 1}, "tool_tokens": {"cloud": 40}}

Case = tuple[str, dict[str, Any], str]  # A model, the simulator's switches, and the rows that should fail.


def swap(to: str, applies_to: str) -> dict[str, Any]:
    return {"pool": {to: 1}, "applies_to": applies_to}


HONEST: list[Case] = [
    *((model, switches, "") for model in (CLAUDE, GPT, GEMINI) for switches in ({}, TWO_HOSTS)),
    (GEMINI, {"lost_cache_share": 0.5}, ""),  # Google promises no hits.
]
TRICKS: list[Case] = [
    (GPT, {"pool": {LUNA: 1}}, "identity"),
    (CLAUDE, {"pool": {HAIKU: 1}}, "identity signature"),
    (GPT, {"claimed_model": LUNA}, "identity"),
    (GPT, swap(LUNA, "tool_results"), "routing"),
    (CLAUDE, swap(HAIKU, "tool_results"), "routing signature"),
    (CLAUDE, swap(GPT, "with_tools"), "routing"),
    (GPT, swap(GEMINI, "with_system_prompt"), "routing"),
    (GEMINI, swap(LUNA, "long"), "routing"),
    (GPT, swap(LUNA, "sub_agents"), "routing"),
    (CLAUDE, swap(GPT, "without_challenge"), "routing"),
    (GPT, {"applies_to": "follow_ups", "fault": "bad_request"}, "routing"),
    (GPT, {"hidden_tokens": 60}, "hidden_input"),
    (GPT, {"hidden_tokens": 400}, "hidden_input"),
    (GPT, {"hidden_tokens": 500, "applies_to": "with_tools"}, "bill"),
    (CLAUDE, {"hidden_tokens": 2000}, "hidden_input"),
    (CLAUDE, {"drops_system_prompt": True}, "hidden_input"),
    (GPT, {"input_cap": 3000}, "hidden_input"),
    (GPT, {"input_factor": 1.05}, "bill"),
    (CLAUDE, {"input_factor": 1.3}, "bill"),
    (GPT, {"input_factor": 1.3, "applies_to": "tool_results"}, "bill"),
    (GPT, {"output_factor": 1.5}, "bill"),
    (CLAUDE, {"output_factor": 3}, "bill"),
    (GPT, {"billed_reasoning_factor": 2}, "bill"),
    (CLAUDE, {"billed_reasoning_factor": 3}, "bill"),
    (CLAUDE, {"counts_input_twice": True}, "bill"),
    (CLAUDE, {"bills_reads_as_writes": True}, "cache"),
    (CLAUDE, {"lost_cache_share": 0.7}, "cache"),
    (GPT, {"cache_life": 0}, "cache"),
    *((model, {"output_cap": 300}, "tool_calls") for model in (GPT, CLAUDE)),
    (GPT, {"reasoning_cap": 512}, "tool_calls"),
    (CLAUDE, {"reasoning_cap": 1024}, "tool_calls"),
    (GPT, {"dropped_context": (0.3, 0.6)}, "hidden_input"),
    *((model, {"drops_images": True}, "hidden_input") for model in (GPT, CLAUDE, GEMINI)),
    *((model, {"flaws": {"schema_ignored": 1}}, "tool_calls") for model in (GPT, CLAUDE, GEMINI)),
    (CLAUDE, {"signature": "missing"}, "signature"),
    (CLAUDE, {"signature": "constant"}, "signature"),
    *(
        (model, {"flaws": {flaw: 1}}, "tool_calls")
        for model, flaws in (
            (GPT, "cut_arguments unknown_tool extra_call empty only_reasoning tokenizer_marks advert"),
            (
                CLAUDE,
                "call_in_text wrong_arguments doubled_chunks endless_token lost_characters",
            ),
        )
        for flaw in flaws.split()
    ),
]
# So short a test finds these only in most runs.
FAINT_TRICKS: dict[str, Case] = {
    "Claude's reasoning is billed twice": (CLAUDE, {"billed_reasoning_factor": 2}, "bill"),
    "Half of the cache's hits are lost": (CLAUDE, {"lost_cache_share": 0.5}, "cache"),
    "Half of the answers are another model's": (GPT, {"pool": {GPT: 1, LUNA: 1}}, "identity"),
    "Half of the calls are cut": (GPT, {"flaws": {"cut_arguments": 0.5}}, "tool_calls"),
}


def write_bank(folder: Path) -> list[str]:
    """Return the flags that make `check` use it."""
    models = {name: STAND_INS[name] for name in (CLAUDE, HAIKU, GPT, LUNA, GEMINI)}
    (folder / "unified_reference.jsonl").write_bytes(reference_file(models))
    return ["--bank", str(folder), "--data-dir", str(folder)]


@contextmanager
def on_a_thread(provider: Provider) -> Iterator[Provider]:
    """The command runs its own event loop, and needs the main thread for its signals."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(provider.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield provider
    finally:
        asyncio.run_coroutine_threadsafe(provider.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def scorecard(case: Case, seed: int, flags: list[str]) -> Any:
    model, switches, _ = case
    with on_a_thread(Provider(seed=seed)) as provider:
        provider.switch(**switches)
        command = ["check", "-b", provider.url, "-k", "any", "-m", model, "--agent", "--json", *flags]
        result = CliRunner().invoke(app, command, env={"no_proxy": "*"})
    return json.loads(result.stdout)["scorecard"]


def figures(runs: int, flags: list[str]) -> Iterator[Figure]:
    groups: dict[str, Sequence[Case]] = {"Honest providers": HONEST, "Plain tricks": TRICKS}
    for name, cases in (groups | {name: [case] * 4 for name, case in FAINT_TRICKS.items()}).items():
        right, requests = 0, []
        for seed, case in enumerate([*cases] * runs):
            card = scorecard(case, seed, flags)
            failed = {topic for topic, row in card["checks"].items() if row["result"] == "failed"}
            right += failed == set(case[2].split())
            requests.append(card["requests"])
            if failed != set(case[2].split()):
                print(case, "failed", sorted(failed), file=sys.stderr)
        yield Figure(
            name,
            f"right in {right} of {len(requests)} runs, with {min(requests)} to {max(requests)} requests",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(figures(int(sys.argv[1]) if sys.argv[1:] else RUNS, write_bank(Path(folder))))
