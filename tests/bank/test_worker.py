import asyncio
import os
import subprocess
import sys

import pytest

from servedby.bank.fit import fit_snapshot
from servedby.bank.loader import read_local
from servedby.bank.snapshot import take_snapshot
from servedby.bank.worker import fit_in_child
from servedby.config.schema import BankSettings
from servedby.errors import UserError
from tests.support.small_bank import REFERENCE, reference


@pytest.fixture
def children(monkeypatch):
    started, start = asyncio.Queue(), asyncio.create_subprocess_exec

    async def start_and_note(*arguments, **options):
        started.put_nowait(child := await start(*arguments, **options))
        return child

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_and_note)
    return started


def snapshot_of(data, folder):
    (folder / REFERENCE).write_bytes(data)
    return take_snapshot(read_local(str(folder)), BankSettings())


async def test_the_child_gives_the_same_fit_at_a_lower_priority(tmp_path, children):
    snapshot = snapshot_of(reference(), tmp_path)
    fitting = asyncio.create_task(fit_in_child(snapshot))

    assert os.getpriority(os.PRIO_PROCESS, (await children.get()).pid) >= min(19, os.nice(0) + 1)
    assert await fitting == fit_snapshot(snapshot)


async def test_the_childs_refusal_reaches_the_caller(tmp_path):
    with pytest.raises(UserError, match=r"unified_reference\.jsonl, line 5"):
        await fit_in_child(snapshot_of(reference() + b"{", tmp_path))


async def test_a_killed_child_is_an_error_that_names_the_bank(tmp_path, children):
    fitting = asyncio.create_task(fit_in_child(snapshot_of(reference(), tmp_path)))
    (await children.get()).kill()

    with pytest.raises(UserError, match=r"unified_reference\.jsonl: fitting failed.*-9"):
        await fitting


async def test_cancelling_ends_the_child(tmp_path, children):
    fitting = asyncio.create_task(fit_in_child(snapshot_of(reference(), tmp_path)))
    child = await children.get()
    fitting.cancel()
    await asyncio.gather(fitting, return_exceptions=True)

    assert child.returncode == -9


def test_the_child_ends_when_its_parent_is_killed():
    # The child's input stays open, so only the loss of its parent can end it.
    script = (
        "import os, subprocess, sys, time\n"
        "subprocess.Popen([sys.executable, '-m', 'servedby.bank.worker', str(os.getpid())])\n"
        "print('started', flush=True)\n"
        "time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        parent.kill()
        parent.wait()

        assert parent.stdout.read() == b""  # Returns once the child, which shares the pipe, is gone.
