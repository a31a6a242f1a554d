"""Tells apart the traffic of targets that differ only in the host that `body.provider` pins them to."""

from collections.abc import Mapping

from servedby.dialects.decoding import dig

Pin = frozenset[str]  # The hosts that a request allows. Empty if the router may choose.


def pin_of(provider: object) -> Pin:
    """OpenRouter takes the hosts in `only` or `order`. Other gateways take one name."""
    hosts = dig(provider, "only") or dig(provider, "order") or provider
    return frozenset(
        each.lower() for each in (hosts if isinstance(hosts, list) else [hosts]) if isinstance(each, str)
    )


def takers(pins: Mapping[str, Pin], request: Pin) -> list[str]:
    """The names of the targets for which a request speaks, among those of one upstream and model."""
    if not request and len(set(pins.values())) == 1:
        return list(pins)  # There is no other target whose traffic it could be.

    pinned = [name for name, pin in pins.items() if request and request <= pin]
    return pinned or [name for name, pin in pins.items() if not pin]
