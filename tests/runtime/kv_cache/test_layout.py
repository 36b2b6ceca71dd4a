"""How layers are fitted into pages, at the sizes of real models."""

import pytest
import torch

from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.kv_cache.layout import CacheLayout
from specfleet_runtime.kv_cache.spec import (
    FullAttentionSpec,
    RecurrentSpec,
    SharedKVSpec,
    SlidingWindowSpec,
    page_bytes,
)
from specfleet_runtime.kv_cache.storage import CacheStorage

LLAMA = [FullAttentionSpec(8, 128, "fp8")] * 32
MISTRAL = [SlidingWindowSpec(8, 128, "fp8", 4096)] * 32
GEMMA4_31B = ([SlidingWindowSpec(16, 256, "fp8", 1024)] * 5 + [FullAttentionSpec(4, 512, "fp8")]) * 10
GPT_OSS = [SlidingWindowSpec(8, 64, "fp8", 128), FullAttentionSpec(8, 64, "fp8")] * 18
QWEN3_5 = ([RecurrentSpec(500)] * 3 + [FullAttentionSpec(4, 256, "fp8")]) * 16


def choose(specs, max_model_len=131072, drafter_bytes=0):
    return CacheLayout.choose(specs, max_model_len, max_tokens_in_flight=4096, drafter_bytes=drafter_bytes)


@pytest.mark.parametrize("specs", [LLAMA, MISTRAL, GEMMA4_31B, GPT_OSS], ids=["llama", "mistral", "gemma", "gpt-oss"])
def test_these_models_waste_no_byte_of_any_page(specs):
    layout = choose(specs)
    assert (1 + layout.num_window_groups) * layout.page_bytes(dict(enumerate(specs))) == page_bytes(specs)


def test_a_window_that_covers_the_context_needs_no_window_pages():
    assert choose(MISTRAL).is_hybrid
    assert not choose(MISTRAL, max_model_len=4096).is_hybrid


def test_a_state_takes_fewer_pages_when_a_drafter_makes_them_larger():
    specs = dict(enumerate(QWEN3_5))
    for drafter_bytes in (0, page_bytes(QWEN3_5)):
        layout = choose(QWEN3_5, drafter_bytes=drafter_bytes)
        state_bytes = layout.num_state_pages * layout.page_bytes(specs, drafter_bytes)
        assert 1 <= state_bytes / (48 * 500 * 8192) < 1.03


@pytest.mark.parametrize("specs", [LLAMA, GEMMA4_31B, QWEN3_5], ids=["llama", "gemma", "qwen"])
@pytest.mark.parametrize("context_len", [48, 1000, 100_000])
def test_the_pages_for_a_context_are_the_fewest_that_hold_it(specs, context_len):
    layout = choose(specs)
    num_pages = layout.num_pages_for(context_len)
    assert layout.num_slots(num_pages) >= context_len + MAX_SPAN_ROWS > layout.num_slots(num_pages - 1)


def test_a_stage_with_only_window_layers_fits_them_in_the_models_groups():
    layout = choose(GEMMA4_31B)
    stage = {index: GEMMA4_31B[index] for index in range(5)}
    assert layout.page_bytes(stage) == GEMMA4_31B[0].page_bytes
    assert layout.window_groups(stage, layout.page_bytes(stage)) == [[0], [1], [2], [3], [4]]


def test_the_layers_of_a_page_do_not_overlap_and_a_sharing_layer_has_its_sources():
    window = SlidingWindowSpec(1, 64, "fp8", 70)
    specs = [FullAttentionSpec(1, 128, "fp8"), window, FullAttentionSpec(2, 64, "bf16"), window, SharedKVSpec(3)]
    cache = CacheStorage(CpuKernels(1), dict(enumerate(specs)), choose(specs), num_pages=3)
    assert cache.layers[4] is cache.layers[3]

    for group in cache.groups:
        page = 0 if group.window_group is None else 2
        for tensor in vars(group.tensors).values():
            if tensor is not None:
                assert not tensor[:, page].any()
                tensor[:, page] = 1 if tensor.dtype == torch.uint8 else 1.1  # No byte of either is zero.
    num_written = cache.memory.count_nonzero(1).tolist()
    assert num_written == [page_bytes([specs[0], specs[2]]), 0, 2 * window.page_bytes]
