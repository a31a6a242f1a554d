"""One cap on the bytes that observation, follow-ups and the guard keep, over all requests together."""

from servedby.files import MIB

MOST_BYTES = 192 * MIB  # With the proxy's own needs, well inside the 1 GiB of the shipped pod.

# Copies may fill only this share, which leaves the guard room for several of the largest requests.
SHARE_FOR_COPIES = 1 / 3


class Memory:
    """Counts, and allocates nothing. It belongs to the event loop's thread."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.most_bytes = most_bytes
        self.used = 0

    def hold(self, *, for_guard: bool = False) -> "Hold":
        return Hold(self, self.most_bytes if for_guard else int(self.most_bytes * SHARE_FOR_COPIES))


class Hold:
    """One buffer's part of the cap. It is given back by ``release``, or when the hold is dropped."""

    __slots__ = ("_limit", "_memory", "size")

    def __init__(self, memory: Memory, limit: int) -> None:
        self.size = 0
        self._memory = memory
        self._limit = limit

    def resize(self, size: int) -> bool:
        """Whether the buffer may be this large. If not, nothing has changed. Shrinking always succeeds."""
        used = self._memory.used - self.size + size
        if size > self.size and used > self._limit:
            return False
        self._memory.used, self.size = used, size
        return True

    def release(self) -> None:
        self.resize(0)

    __del__ = release
