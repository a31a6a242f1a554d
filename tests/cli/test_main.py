"""What every command shares: mistyped names, narrow locales and full disks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import SERVEDBY, run

NARROW = {"PYTHONIOENCODING": "ascii", "COLUMNS": "20"}


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'score'?" in run("scor").stderr


def test_a_narrow_locale_replaces_what_it_lacks():
    result = run("--help", env=NARROW)

    assert result.returncode == 0
    assert "?" in result.stdout


def test_json_is_utf8_in_any_locale():
    program = r"from servedby.cli.shared.terminal import print_json; print_json('\u6a21')"
    printed = subprocess.check_output([sys.executable, "-c", program], env=NARROW)

    assert json.loads(printed) == "\u6a21"


def test_an_argument_that_is_no_text_is_refused():
    # The name fails as it is put into the request, so nothing connects.
    result = run("gate", "caf\udce9", "--admin", "127.0.0.1:0", env={"PYTHONUTF8": "1"})

    assert (result.returncode, result.stderr) == (1, "error: an argument or a variable is not utf-8 text\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_output_is_named():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*SERVEDBY, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)

    assert (result.returncode, result.stderr) == (
        1,
        "error: cannot write the output: No space left on device\n",
    )


@pytest.mark.parametrize(
    ("command", "needed"),
    [("status", []), ("gate", []), ("probe", []), ("blind", ["yaml"]), ("notify", ["aiohttp", "yaml"])],
)
def test_a_command_loads_no_heavy_library_that_it_does_not_need(command, needed):
    program = f"import sys, servedby.cli.main, servedby.cli.{command}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert sorted({"aiohttp", "numpy", "sqlalchemy", "jinja2", "yaml"} & set(loaded)) == needed
