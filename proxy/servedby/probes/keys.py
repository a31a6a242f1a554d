"""A relay may route by key, so probes say little about traffic that carries another key than theirs."""

import contextlib

from servedby.config.schema import Config
from servedby.errors import UserError
from servedby.secret import Secret


class ProbeKeys:
    """Lets traffic be compared with the probes' keys without ever handing them over."""

    def __init__(self) -> None:
        self._keys: dict[str, Secret] = {}

    def read(self, config: Config) -> None:
        keys = {}
        for name in {target.upstream for target in config.targets}:
            with contextlib.suppress(UserError):  # The next round reports it.
                if key := config.upstreams[name].key.read():
                    keys[name] = key
        self._keys = keys

    def matches(self, upstream: str, key: str) -> bool | None:
        """None where there is no probe key to compare with."""
        own = self._keys.get(upstream)
        return own.matches(key) if own else None
