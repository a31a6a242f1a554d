"""What the data plane tells the audit and the status page about traffic that is failing."""

import msgspec


class Failing(msgspec.Struct, frozen=True):
    requests: int  # The latest ones, of which `failed` failed.
    failed: int
    in_a_row: int  # Up to the latest request. It can be more than `requests`.
    since: float  # On the wall clock.
    cause: str  # A clause, such as "the upstream answered 529".
    remedy: str
    wants_probe: bool  # False for a rate limit, which probes would make worse, and for a refused key.
