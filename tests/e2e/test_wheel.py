"""The package works away from the checkout: templates, migrations and runbooks are inside it."""

import subprocess
import sys
import zipfile

from tests.conftest import ROOT
from tests.support.serving import MODEL, Served, settings


async def test_the_built_wheel_serves_audits_and_shows_its_pages(tmp_path, provider):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")

    proxy = Served(
        tmp_path, settings(tmp_path, provider.url), env={"PYTHONPATH": str(tmp_path / "installed")}
    )
    where = [sys.executable, "-c", "import servedby; print(servedby.__file__)"]
    assert str(tmp_path) in subprocess.check_output(where, env=proxy.env, text=True)

    async with proxy:
        await proxy.until_verdict(attribution=MODEL)
        pages = [await proxy.get(path) for path in ("/", "/targets/flagship", "/style.css", "/runbooks")]

    assert MODEL in pages[0]
    assert all(pages)
