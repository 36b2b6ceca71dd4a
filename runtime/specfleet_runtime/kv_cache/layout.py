"""How a model's layers divide the pages of one pool between them. This is arithmetic, and allocates nothing.

All pages have the same size, and any page can serve in any of three ways:

- A *token page* holds `PAGE_SIZE` tokens of every layer that keeps its whole context, drafters' included. Those layers
  set the size of a page. A page table lists token pages, and a plain model has no others.
- A *window page* holds the same tokens for one group of sliding-window layers, as many as fit. A token page has one
  attached for each group, for as long as its tokens are in the window.
- A *state page* holds a part of one sequence's recurrent state.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.kv_cache.spec import (
    STATE_BLOCK_BYTES,
    KVCacheSpec,
    RecurrentSpec,
    SlidingWindowSpec,
    page_bytes,
)

# Token pages cannot be empty. So if every layer has a window, one in this many keeps its whole context anyway.
LAYERS_PER_UNWINDOWED_LAYER = 16
# A paused request resumes where its slowest drafter is. Window pages are kept for one that is this many tokens behind.
MAX_DRAFTER_LAG = PAGE_SIZE

LayerSpecs = Mapping[int, KVCacheSpec]  # by the layer's index in the whole model


@dataclass(frozen=True)
class CacheLayout:
    """Every rank of a sharded model has the same one, though their pages may differ in size."""

    window: int = 0  # in tokens: the longest among `window_layers`
    window_layers: frozenset[int] = frozenset()  # These lie in window pages.
    num_window_groups: int = 0
    num_state_pages: int = 0  # for each sequence
    max_tokens_in_flight: int = 0  # of one prompt, over all the steps that have not returned

    @classmethod
    def choose(
        cls, specs: Sequence[KVCacheSpec], max_model_len: int, max_tokens_in_flight: int, drafter_bytes: int = 0
    ) -> Self:
        """`specs` are one tensor rank's, for the whole model. Drafters store `drafter_bytes` in a token page."""
        windows = {
            index: spec.sliding_window
            for index, spec in enumerate(specs)
            if isinstance(spec, SlidingWindowSpec) and spec.sliding_window + MAX_DRAFTER_LAG < max_model_len
        }
        if not any(spec.page_bytes for index, spec in enumerate(specs) if index not in windows):
            for index in list(windows)[::LAYERS_PER_UNWINDOWED_LAYER]:
                del windows[index]

        layout = cls(max(windows.values(), default=0), frozenset(windows), max_tokens_in_flight=max_tokens_in_flight)
        layer_specs = dict(enumerate(specs))
        num_bytes = layout._min_page_bytes(layer_specs, drafter_bytes)
        return replace(
            layout,
            num_window_groups=len(layout.window_groups(layer_specs, num_bytes)),
            num_state_pages=cdiv(num_state_blocks(specs), max(num_bytes // STATE_BLOCK_BYTES, 1)),
        )

    @classmethod
    def without_windows(cls, specs: LayerSpecs) -> Self:
        """For a cache that no manager frees pages in. Sliding-window layers keep all their tokens."""
        return cls.choose(list(specs.values()), max_model_len=0, max_tokens_in_flight=0)

    @property
    def is_hybrid(self) -> bool:
        """Whether there is any other kind of page than token pages."""
        return bool(self.num_window_groups or self.num_state_pages)

    @property
    def max_window_len(self) -> int:
        """The most token pages of one sequence that have window pages attached."""
        num_tokens = MAX_DRAFTER_LAG + self.window + self.max_tokens_in_flight + 3 * MAX_SPAN_ROWS
        return cdiv(num_tokens, PAGE_SIZE) + 1

    def window_start(self, position: int) -> int:
        """The index in a page table of the first page that the token at `position` may read in a window layer."""
        return max(position - self.window, 0) // PAGE_SIZE

    def num_pages_for(self, context_len: int) -> int:
        """The most pages that one sequence needs, which is during its prefill."""
        num_token_pages = num_token_pages_for(context_len)
        num_window_pages = self.num_window_groups * min(num_token_pages, self.max_window_len)
        return num_token_pages + num_window_pages + self._num_pages_to_restore

    def num_pages_to_decode(self, context_len: int) -> int:
        """The pages that a sequence holds once its prompt is computed."""
        num_token_pages = num_token_pages_for(context_len)
        window_len = num_token_pages - self.window_start(context_len)
        return num_token_pages + self.num_window_groups * window_len + self.num_state_pages

    def num_slots(self, num_pages: int) -> int:
        """How many tokens the pool holds, if they all belong to one sequence."""
        num_pages = max(num_pages - self._num_pages_to_restore, 0)
        within_window = num_pages // (1 + self.num_window_groups)
        beyond_window = num_pages - self.num_window_groups * self.max_window_len
        return max(within_window, beyond_window) * PAGE_SIZE

    def page_bytes(self, specs: LayerSpecs, drafter_bytes: int = 0) -> int:
        """The smallest page that serves a rank with these layers."""
        num_bytes = self._min_page_bytes(specs, drafter_bytes)
        if self.num_state_pages:
            blocks_per_page = cdiv(num_state_blocks(specs.values()), self.num_state_pages)
            num_bytes = max(num_bytes, blocks_per_page * STATE_BLOCK_BYTES)

        # A pipeline stage may have more than its share of the window layers.
        layer_sizes = {spec.page_bytes for spec in self._window_specs(specs).values()}
        while len(self.window_groups(specs, num_bytes)) > self.num_window_groups:
            num_bytes = min((num_bytes // size + 1) * size for size in layer_sizes)
        return num_bytes

    def token_page_groups(self, specs: LayerSpecs) -> list[list[int]]:
        """The layers in a token page, with those of one layout together."""
        stored = {index: spec for index, spec in specs.items() if spec.page_bytes and index not in self.window_layers}
        return _group_by_storage(stored)

    def window_groups(self, specs: LayerSpecs, num_page_bytes: int) -> list[list[int]]:
        """The layers in each of a token page's window pages."""
        groups = []
        for layers in _group_by_storage(self._window_specs(specs)):
            layers_per_page = num_page_bytes // specs[layers[0]].page_bytes
            groups += [layers[start : start + layers_per_page] for start in range(0, len(layers), layers_per_page)]
        return groups

    @property
    def _num_pages_to_restore(self) -> int:
        """A state, and the snapshot that is being copied into it."""
        return 2 * self.num_state_pages

    def _window_specs(self, specs: LayerSpecs) -> dict[int, KVCacheSpec]:
        return {index: spec for index, spec in specs.items() if index in self.window_layers}

    def _min_page_bytes(self, specs: LayerSpecs, drafter_bytes: int) -> int:
        """A page holds all the layers of a token page, and at least one of any other."""
        token_page_bytes = page_bytes(spec for index, spec in specs.items() if index not in self.window_layers)
        window_layer_sizes = [spec.page_bytes for spec in self._window_specs(specs).values()]
        return max(token_page_bytes + drafter_bytes, *window_layer_sizes, STATE_BLOCK_BYTES)


def num_token_pages_for(context_len: int) -> int:
    """A sequence needs room for a whole draft tree after its last token."""
    return cdiv(context_len + MAX_SPAN_ROWS, PAGE_SIZE)


def num_state_blocks(specs: Iterable[KVCacheSpec]) -> int:
    return sum(spec.num_blocks for spec in specs if isinstance(spec, RecurrentSpec))


def max_tokens_in_flight(max_num_tokens: int, num_stages: int) -> int:
    """A pipeline has a step in flight for each stage, and a single stage is scheduled one step ahead."""
    return max_num_tokens * max(num_stages, 2)


def _group_by_storage(specs: LayerSpecs) -> list[list[int]]:
    groups: dict[KVCacheSpec, list[int]] = {}
    for index, spec in specs.items():
        groups.setdefault(spec.storage_spec, []).append(index)
    return list(groups.values())
