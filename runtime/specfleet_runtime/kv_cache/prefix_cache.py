"""Finds pages by the prefix whose keys and values they hold, and chooses which of them to evict."""

import hashlib
from array import array
from collections import OrderedDict


def hash_tenant(tenant: str) -> bytes:
    """Starts a chain of page hashes, so that two tenants never share a page."""
    return hashlib.blake2b(tenant.encode(errors="surrogatepass")).digest()


def hash_page(previous_hash: bytes, tokens: list[int]) -> bytes:
    """The result stands for the tenant and for every token up to the end of the page."""
    return hashlib.blake2b(previous_hash + array("i", tokens).tobytes(), digest_size=16).digest()


class PrefixCache:
    """A page stays here after its last request has freed it. Such pages are evicted least recently used first."""

    def __init__(self) -> None:
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # in the order of eviction

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def lookup(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def contains(self, page: int) -> bool:
        return page in self._hash_by_page

    def insert(self, page_hash: bytes, page: int) -> None:
        """The page must be full, and must not be written again. If the prefix already has a page, that one stays."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def remove(self, page: int) -> None:
        del self._page_by_hash[self._hash_by_page.pop(page)]
        self._evictable.pop(page, None)

    def mark_evictable(self, page: int) -> None:
        self._evictable[page] = None

    def mark_in_use(self, page: int) -> None:
        self._evictable.pop(page, None)

    def evict(self) -> int:
        page = next(iter(self._evictable))
        self.remove(page)
        return page
