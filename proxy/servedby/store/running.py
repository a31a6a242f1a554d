"""Keeps two processes on one SQLite file from auditing different endpoints under one target name.

Each process lists its targets in a file that it keeps locked. The system drops the lock when the process
ends, however it ends, so an unlocked file is a dead process's.
"""

import contextlib
import fcntl
import secrets
import time
from pathlib import Path
from typing import IO

import msgspec

from servedby.config.schema import Config
from servedby.errors import UserError

# A process that was killed keeps its lock until the system has ended it, and so does a child that it was
# starting. On a busy machine that takes a while.
DYING_SECONDS = 5.0
_POLL_SECONDS = 0.05


class RunningTargets:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def register(self, config: Config, *, is_reload: bool = False) -> None:
        """Raise UserError if a live process has one of these targets' names at another URL.

        A reload is not refused, or replicas could never move to a new URL one after the other.
        """
        self.release()
        if config.database is not None or not config.targets:
            return

        folder = config.data_dir / "running"
        # A URL's query may hold a key.
        urls = {
            each.name: str(config.upstreams[each.upstream].url).partition("?")[0] for each in config.targets
        }

        # The database reports a folder that can't be written. That must not keep traffic from flowing.
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Of two that start together, one goes first.
                _refuse_rivals(folder, {} if is_reload else urls)

                self._file = (folder / f"{secrets.token_hex(8)}.json").open("xb", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX)
                self._file.write(msgspec.json.encode(urls))

    def release(self) -> None:
        if self._file is not None:
            self._file.close()


def _refuse_rivals(folder: Path, urls: dict[str, str]) -> None:
    deadline = time.monotonic() + DYING_SECONDS
    for path in folder.glob("*.json"):
        while rivals := [
            (name, url) for name, url in _listed_if_alive(path).items() if urls.get(name, url) != url
        ]:
            if time.monotonic() > deadline:
                name, url = rivals[0]
                raise UserError(
                    f"another servedby is auditing {name} at {url} in the data folder {folder.parent}, and "
                    f"answers from {urls[name]} would be mixed with its answers. Give this one its own "
                    "folder with --data-dir, or stop the other"
                )
            time.sleep(_POLL_SECONDS)


def _listed_if_alive(path: Path) -> dict[str, str]:
    with path.open("rb") as file, contextlib.suppress(msgspec.DecodeError):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return msgspec.json.decode(file.read(), type=dict[str, str])
        path.unlink()
    return {}
