"""Which pages of the KV cache are in use. The scheduler is the only owner, so there is no lock."""

from collections import deque


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = deque(range(count))
        self._references = [0] * count

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> tuple[int, ...]:
        pages = tuple(self._free.popleft() for _ in range(count))
        self.hold(pages)
        return pages

    def hold(self, pages: tuple[int, ...]) -> None:
        for page in pages:
            self._references[page] += 1

    def drop(self, pages: tuple[int, ...]) -> None:
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                self._free.appendleft(page)  # reused first, so a CPU's memory use follows its load
