"""``servedby check``"""

from servedby.cli.check.command import app

__all__ = ["app"]
