"""Chooses the sizes of the KV cache and the swap pool, and refuses sizes that cannot work."""

from dataclasses import replace
from typing import NamedTuple

import torch

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.kv_cache import spec
from specfleet_runtime.kv_cache.layout import CacheLayout, max_tokens_in_flight
from specfleet_runtime.models.interface import Model
from specfleet_runtime.models.partition import MtpPartition
from specfleet_runtime.models.transformer import Transformer
from specfleet_runtime.runner.batch_limits import BatchLimits, logits_buffer_bytes, page_table_bytes
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.spec_decode.drafters.registry import drafter_class

MIB = 1 << 20
GIB = 1 << 30
MAX_DEFAULT_SWAP_BYTES = 4 * GIB


class CachePlan(NamedTuple):
    layout: CacheLayout
    num_pages: int
    page_bytes: int  # on this rank, with its drafters

    @property
    def num_bytes(self) -> int:
        return self.num_pages * self.page_bytes


def plan_cache(
    settings: EngineSettings,
    model: Model,
    limits: BatchLimits,
    drafter_bytes: int,
    process_group: ProcessGroup | None,
    reserved_bytes: int = 0,
) -> CachePlan:
    """Call it on every rank, once the model and the drafters are loaded. The cache leaves `reserved_bytes` free.

    A page has the same number and the same use on every rank. So the rank with the largest pages decides the layout,
    and the rank with room for the fewest decides how many there are.
    """
    assert isinstance(model, Transformer)
    agree_on_min = process_group.all_reduce_min if process_group else int
    layout = _choose_layout(settings, model, limits, drafter_bytes)
    layout = replace(
        layout,
        num_window_groups=agree_on_min(layout.num_window_groups),
        num_state_pages=agree_on_min(layout.num_state_pages),
    )

    page_bytes = _page_bytes(settings, model, layout, drafter_bytes)
    num_local_ranks = process_group.num_local_ranks if process_group else 1
    num_pages = _choose_num_pages(settings, model, limits, layout, page_bytes, num_local_ranks, reserved_bytes)
    return CachePlan(layout, agree_on_min(num_pages), page_bytes)


def check_room_beside_mtp(
    settings: EngineSettings, model: Transformer, limits: BatchLimits, mtp: MtpPartition, num_local_ranks: int
) -> None:
    """Raises the error that `plan_cache` would raise on this rank, if the MTP layer were loaded first."""
    drafter_bytes = spec.page_bytes(mtp.kv_cache_specs(settings.kv_cache))
    layout = _choose_layout(settings, model, limits, drafter_bytes)
    page_bytes = _page_bytes(settings, model, layout, drafter_bytes)
    _choose_num_pages(settings, model, limits, layout, page_bytes, num_local_ranks, unloaded_bytes=mtp.weight_bytes)


def _choose_layout(
    settings: EngineSettings, model: Transformer, limits: BatchLimits, drafter_bytes: int
) -> CacheLayout:
    return CacheLayout.choose(
        model.whole_model_cache_specs(settings.kv_cache),
        model.max_model_len,
        max_tokens_in_flight(limits.max_num_tokens, settings.pipeline_parallel),
        drafter_bytes,
    )


def _page_bytes(settings: EngineSettings, model: Model, layout: CacheLayout, drafter_bytes: int) -> int:
    specs = dict(zip(model.layer_indices, model.kv_cache_specs(settings.kv_cache), strict=True))
    return layout.page_bytes(specs, drafter_bytes)


def _choose_num_pages(
    settings: EngineSettings,
    model: Model,
    limits: BatchLimits,
    layout: CacheLayout,
    bytes_per_page: int,
    num_local_ranks: int,
    unloaded_bytes: int = 0,
) -> int:
    """The pages that this rank has room for, beside `unloaded_bytes` that are yet to be allocated."""
    device = model.load_config.kernels.device
    cache_bytes = settings.kv_cache_size
    if not cache_bytes:
        max_useful_pages = limits.max_num_seqs * layout.num_pages_for(model.max_model_len)
        budget_bytes = resource_limits.cache_budget(
            device, num_local_ranks=num_local_ranks, unloaded_bytes=unloaded_bytes
        )
        if device.type != "cpu":  # A CPU's budget already leaves half of the memory.
            num_learned_drafters = sum(drafter_class(drafter.type).runs_model for drafter in settings.drafters)
            budget_bytes -= logits_buffer_bytes(
                limits, model.logits_width, num_learned_drafters, settings.tensor_parallel
            )
            budget_bytes -= page_table_bytes(
                limits, model.max_model_len, layout.num_window_groups, num_learned_drafters
            )
        cache_bytes = min(budget_bytes, max_useful_pages * bytes_per_page)

    # On a CPU, too large an allocation would succeed, and the process would be killed once the cache had filled.
    spare_bytes = max(resource_limits.free_memory(device, num_local_ranks) - unloaded_bytes, 0)
    if cache_bytes > spare_bytes:
        raise StartError(
            f"A KV cache of {cache_bytes / GIB:.2f} GiB does not fit in the {spare_bytes / GIB:.2f} GiB of memory "
            "that the model leaves: make it smaller."
        )

    # Unless the user asked for a context length, one page will do, and the context is cut to fit the cache.
    context_len = settings.max_context or PAGE_SIZE - MAX_SPAN_ROWS
    needed_bytes = layout.num_pages_for(context_len) * bytes_per_page
    if cache_bytes < needed_bytes:
        raise StartError(
            f"The KV cache has {max(cache_bytes, 0) / MIB:.2f} MiB, but a context of {context_len} tokens needs "
            f"{needed_bytes / MIB:.2f} MiB: give it more memory, or shorten the context."
        )
    return cache_bytes // bytes_per_page


def choose_swap_bytes(settings: EngineSettings, device: torch.device, cache_bytes: int, num_local_ranks: int) -> int:
    spare_bytes = resource_limits.spare_memory(num_local_ranks=num_local_ranks)
    if settings.swap_size is None:
        if device.type == "cpu":  # The same memory serves better as more KV cache.
            return 0
        return min(MAX_DEFAULT_SWAP_BYTES, cache_bytes, spare_bytes // 4)

    if device.type == "cpu":  # The KV cache is allocated but not yet written, so it does not show as used.
        spare_bytes = max(spare_bytes - cache_bytes, 0)
    if settings.swap_size > spare_bytes:
        raise StartError(
            f"A swap pool of {settings.swap_size / GIB:.2f} GiB does not fit in the {spare_bytes / GIB:.2f} GiB "
            "of memory that are left: make it smaller."
        )
    return settings.swap_size
