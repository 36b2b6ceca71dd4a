"""Which pages of the KV cache are free. The scheduler is the only owner, so there is no lock."""

from collections import deque


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = deque(range(count))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> tuple[int, ...]:
        return tuple(self._free.popleft() for _ in range(count))

    def give_back(self, pages: tuple[int, ...]) -> None:
        self._free.extendleft(pages)  # taken again first, so that a CPU's memory use follows its load
