"""The tensors of one rank's KV cache, and where each layer lies in them.

A plain model has a slab for each layout among its layers, [num_layers, num_pages, ...]. A hybrid model has one block of
memory, [num_pages, page_bytes], and each group of layers is a strided view of all of it. So the groups overlap, and the
manager sees to it that a page serves only one of them at a time.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfleet_kernels.cpu import memory as cpu_memory
from specfleet_kernels.interface import Kernels
from specfleet_kernels.recurrent import STATE_BLOCK_SIZE, RecurrentState
from specfleet_runtime.kv_cache.layout import CacheLayout, LayerSpecs
from specfleet_runtime.kv_cache.spec import STATE_BLOCK_BYTES, KVCacheSpec, RecurrentSpec, SharedKVSpec


class CacheGroup(NamedTuple):
    """Layers that have one layout, and lie in the same pages."""

    spec: KVCacheSpec
    tensors: Any  # as `spec.allocate` makes them, such as a `KVCache`
    window_group: int | None  # which of a token page's window pages they lie in; None for the token page itself


class LayerCache(NamedTuple):
    """What one layer's kernels are given."""

    tensors: Any
    layer_index: int  # among the layers in `tensors`
    window_group: int | None = None
    is_recurrent: bool = False


class CacheStorage:
    def __init__(
        self,
        kernels: Kernels,
        specs: LayerSpecs,
        layout: CacheLayout,
        num_pages: int,
        memory: Tensor | None = None,
    ) -> None:
        """`memory` is uint8 [num_pages, bytes], if the caller has it. A drafter's is a part of each of its target's."""
        if memory is None and layout.is_hybrid:
            memory = allocate_pages(kernels.device, num_pages, layout.page_bytes(specs))
        self.layout = layout
        self.num_pages = num_pages
        self.memory = memory
        self.groups: list[CacheGroup] = []
        self.layers: dict[int, LayerCache] = {}
        self._kernels = kernels

        offset = 0
        for layers in layout.token_page_groups(specs):
            spec = specs[layers[0]]
            self._add_group(spec, layers, offset, window_group=None)
            offset += len(layers) * spec.page_bytes
        if memory is not None:
            for window_group, layers in enumerate(layout.window_groups(specs, memory.shape[1])):
                self._add_group(specs[layers[0]], layers, offset=0, window_group=window_group)
            self._add_recurrent_layers(specs, memory)

        for index, spec in specs.items():
            if isinstance(spec, SharedKVSpec):
                self.layers[index] = self.layers[spec.source_layer]

    @property
    def page_tensors(self) -> list[Tensor]:
        """Tensors of the shape [any, num_pages, ...], which between them hold each byte once."""
        if self.memory is not None:
            return [self.memory[None]]
        return [tensor for group in self.groups for tensor in _tensors_of(group.tensors).values()]

    def _add_group(self, spec: KVCacheSpec, layers: list[int], offset: int, window_group: int | None) -> None:
        if self.memory is None:
            tensors = spec.allocate(self._kernels, len(layers), self.num_pages)
        else:
            one_page = spec.allocate(self._kernels, num_layers=1, num_pages=1)
            tensors = _lay_out(one_page, len(layers), self.memory[:, offset : offset + len(layers) * spec.page_bytes])
        self.groups.append(CacheGroup(spec, tensors, window_group))
        for index, layer in enumerate(layers):
            self.layers[layer] = LayerCache(tensors, index, window_group)

    def _add_recurrent_layers(self, specs: LayerSpecs, memory: Tensor) -> None:
        """Their states lie end to end, over all of a sequence's state pages."""
        whole_blocks = memory[:, : memory.shape[1] // STATE_BLOCK_BYTES * STATE_BLOCK_BYTES]
        pages = whole_blocks.view(torch.float32).unflatten(1, (-1, STATE_BLOCK_SIZE))
        first_block = 0
        for layer, spec in specs.items():
            if isinstance(spec, RecurrentSpec):
                self.layers[layer] = LayerCache(RecurrentState(pages, first_block), layer_index=0, is_recurrent=True)
                first_block += spec.num_blocks


def allocate_pages(device: torch.device, num_pages: int, page_bytes: int) -> Tensor:
    if device.type == "cpu":
        return cpu_memory.allocate((num_pages, page_bytes), torch.uint8)
    return torch.zeros(num_pages, page_bytes, dtype=torch.uint8, device=device)


def _tensors_of(cache: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(cache).items() if isinstance(value, Tensor)}


def _lay_out(one_page: Any, num_layers: int, memory: Tensor) -> Any:
    """Repeats the back end's own layout of one page of one layer, for each layer in each row of `memory`."""
    num_pages, num_bytes = memory.shape
    by_layer = memory.unflatten(1, (num_layers, num_bytes // num_layers)).transpose(0, 1)
    views = {}
    offset = 0
    for name, tensor in _tensors_of(one_page).items():
        part = by_layer[:, :, offset : offset + tensor.nbytes].view(tensor.dtype)
        shape = (num_layers, num_pages, *tensor.shape[2:])
        views[name] = part.as_strided(shape, (*part.stride()[:2], *tensor.stride()[2:]))
        offset += tensor.nbytes
    return replace(one_page, **views)
