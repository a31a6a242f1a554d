import asyncio
import signal
from pathlib import Path

from tests.support.cli import SERVEDBY


async def test_it_catches_a_swap_and_a_trick_in_a_tool_loop_and_then_names_the_tokens_file():
    flags = ["demo", "--stay", "--admin-listen", "127.0.0.1:0"]
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*SERVEDBY, *flags, **pipes)
    try:
        story = (await process.stdout.readuntil(b"admin-token")).decode()
        assert Path(story.rpartition("admin token in ")[2]).read_text().strip()
    finally:
        process.send_signal(signal.SIGINT)
        errors = (await process.communicate())[1]

    assert (process.returncode, errors) == (0, b"")
    assert "is simulated" in story.splitlines()[0] and story.index("as expected") < story.index("PAGE")
    last_step = story.partition("\n4. ")[2]
    assert "identity match, traffic diverges" in last_step
    assert "end in a tool result" in last_step.partition("PAGE")[2]
