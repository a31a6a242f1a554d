"""One cap on the bytes that observation, follow-ups and the guard keep, over all requests together."""

from servedby.files import MIB

MOST_BYTES = 192 * MIB  # With the proxy's own needs, well inside the 1 GiB of the shipped pod.

# Copies may fill only this share, which leaves the guard room for several of the largest requests.
SHARE_FOR_COPIES = 1 / 3

# Above this share, only the guard reads ahead. What is left holds one of the largest requests.
SHORT_SHARE = 3 / 4


class Memory:
    """It only counts bytes, and allocates none. It belongs to the event loop's thread."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.most_bytes = most_bytes
        self.used = 0

    @property
    def is_short(self) -> bool:
        return self.used > self.most_bytes * SHORT_SHARE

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
        if size > self.size and self._memory.used - self.size + size > self._limit:
            return False
        self.force(size)
        return True

    def force(self, size: int) -> None:
        """Count bytes even past the cap, because they have arrived and can't be dropped."""
        self._memory.used += size - self.size
        self.size = size

    def release(self) -> None:
        self._memory.used -= self.size
        self.size = 0

    __del__ = release
