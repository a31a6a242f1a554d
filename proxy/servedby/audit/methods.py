"""The versions of the code that turns answers into verdicts. Each journal entry records its own."""

import msgspec

from servedby.fingerprint.discriminant import FIT_VERSION

# Raise this whenever the monitor would make something else of the same journal.
MONITOR_VERSION = 1


class Methods(msgspec.Struct, frozen=True):
    """The versions of the computations behind a verdict. Another version may rightly conclude otherwise."""

    monitor: int
    fit: int

    def __str__(self) -> str:
        return f"monitor {self.monitor}, fit {self.fit}"


METHODS = Methods(monitor=MONITOR_VERSION, fit=FIT_VERSION)
