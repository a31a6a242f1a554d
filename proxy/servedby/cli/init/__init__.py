"""``servedby init``: choose ``models``, give each a ``trial`` probe, and write the ``file``."""

from servedby.cli.init.command import app

__all__ = ["app"]
