"""Sets the process up for forwarding, and runs its event loop."""

import contextlib
import gc
import resource
import sys
from collections.abc import Coroutine
from typing import Any

import uvloop

# How long a scoring thread may keep the interpreter from the event loop. The default is 5 ms, each time.
SWITCH_INTERVAL_SECONDS = 0.0002

# The default of 700 is less than a few dozen requests hold, so the collector would walk those all the time.
OBJECTS_A_COLLECTION = 10_000


def run_proxy(main: Coroutine[Any, Any, None]) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # Imported modules live for ever; walking them would make each full collection a stall.
    gc.set_threshold(OBJECTS_A_COLLECTION)

    # The usual soft limit of 1,024 files would be a hidden cap of some 500 streams.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    uvloop.run(main)
