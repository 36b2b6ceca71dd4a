"""The part of a request's state that the KV cache's managers read and write."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.kv_cache.prefix_cache import hash_page, hash_tenant
from specfleet_runtime.runner.scheduler_output import StateSnapshot


@dataclass
class AttachedPages:
    """What a request of a hybrid model holds beside its token pages."""

    window_start: int = 0  # the index in its page table of the first token page that has window pages
    windows: list[list[int]] = field(default_factory=list)  # those of each token page from there on

    state: list[int] = field(default_factory=list)
    min_resume_position: int = 0  # The state cannot be taken back further than this.
    restoring_from: list[int] = field(default_factory=list)  # a cached snapshot that the next step copies to `state`
    snapshots: dict[int, list[int]] = field(default_factory=dict)  # by position, those that a step has yet to fill
    branch_position: int = 0  # An earlier prompt had the same pages up to here, and left no snapshot.
    output_snapshot_positions: list[int] = field(default_factory=list)  # where it has cached snapshots of its output

    @property
    def window_end(self) -> int:
        return self.window_start + len(self.windows)

    @property
    def pages(self) -> list[int]:
        return list(chain(*self.windows, self.state, self.restoring_from, *self.snapshots.values()))


class PagedRequest(ABC):
    def __init__(self, tokens: list[int], tenant: str, owner_ref_counts: tuple[Counter[int], ...]) -> None:
        self.tokens = tokens  # the prompt, then the output
        self.page_table: list[int] = []
        self.attached = AttachedPages()
        self.next_snapshot: StateSnapshot | None = None  # The decode that reaches its position is to take it.
        self.host_pages: list[int] = []  # while it is swapped out
        self.num_computed_tokens = 0  # Their keys and values are in its pages, or will be when its steps return.
        self.num_stored_tokens = 0  # Those are in place already, for the target model and every drafter.
        self.num_cached_tokens = 0  # It found these in the prefix cache.
        self.num_inserted_pages = 0  # It has offered this many of its first pages to the prefix cache.
        self.hash_chain = [hash_tenant(tenant)]  # Each page's hash is appended when it is first needed.
        self.owner_ref_counts = owner_ref_counts  # Its pages also count in these, by which the cache is shared fairly.

    @property
    def pages(self) -> list[int]:
        """All that it holds."""
        return self.page_table + self.attached.pages

    @property
    @abstractmethod
    def num_shareable_pages(self) -> int:
        """How many of its first pages it may take from the prefix cache."""

    @property
    @abstractmethod
    def num_missing_pages(self) -> int:
        """How many more token pages it needs before it can be scheduled again."""

    @property
    @abstractmethod
    def num_committed_tokens(self) -> int:
        """How many of its first tokens can never change."""

    def page_hash(self, index: int) -> bytes:
        hashes = self.hash_chain
        while len(hashes) <= index + 1:
            start = (len(hashes) - 1) * PAGE_SIZE
            hashes.append(hash_page(hashes[-1], self.tokens[start : start + PAGE_SIZE]))
        return hashes[index + 1]
