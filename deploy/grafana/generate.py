"""Writes the dashboards: ``python deploy/grafana/generate.py [FOLDER]``."""

import sys
from pathlib import Path

from audit import fleet, target
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from traffic import traffic


def main(folder: Path) -> None:
    for build in (fleet, target, traffic):
        text = JSONEncoder(sort_keys=True, indent=2).encode(build().build())
        (folder / f"{build.__name__}.json").write_text(f"{text}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards")
