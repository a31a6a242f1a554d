"""A relay may route by key, so probes say little about traffic that carries another key than theirs."""

import contextlib

from servedby.config.schema import Config
from servedby.errors import UserError
from servedby.secret import Secret

_KeysByModel = dict[tuple[str, str | None], set[Secret]]  # By upstream and model. None is any model.


class ProbeKeys:
    """Compares a request's key with the probes' keys, and never reveals them."""

    def __init__(self) -> None:
        self._keys: _KeysByModel = {}

    def read(self, config: Config) -> None:
        keys: _KeysByModel = {}
        for target in config.targets:
            with contextlib.suppress(UserError):  # The next round reports it.
                if key := config.probe_key(target).read():
                    for model in (target.model, None):
                        keys.setdefault((target.upstream, model), set()).add(key)
        self._keys = keys

    def matches(self, upstream: str, model: str, key: str) -> bool | None:
        """A model with no target may use any probe key of its upstream. None: there is no probe key."""
        own = self._keys.get((upstream, model)) or self._keys.get((upstream, None))
        return any(each.matches(key) for each in own) if own else None
