"""Run the real command in a process of its own."""

import os
import subprocess
import sys

SERVEDBY = [sys.executable, "-m", "servedby"]


def run(*arguments, env=None, stdin="", timeout=120):
    result = subprocess.run(
        [*SERVEDBY, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "COLUMNS": "200", **(env or {})},
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
