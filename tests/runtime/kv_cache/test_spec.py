import pytest

import tiny_model
from planned_bytes import allocated_page_bytes
from specfleet_kernels.reference import ReferenceKernels
from specfleet_runtime.kv_cache.spec import FullAttentionSpec, SlidingWindowSpec, page_bytes
from transformers_reference import load


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_page_takes_exactly_the_bytes_that_its_specs_say(dtype):
    specs = [FullAttentionSpec(3, 128, dtype), SlidingWindowSpec(3, 128, dtype, sliding_window=10)]
    specs.append(FullAttentionSpec(1, 64, dtype))
    assert allocated_page_bytes(ReferenceKernels(), specs) == page_bytes(specs)


def test_a_model_gives_each_layer_its_own_kind_of_spec(tmp_path):
    tiny_model.write(tmp_path, family="qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1)
    specs = load(tmp_path).kv_cache_specs("fp8")
    assert specs == [FullAttentionSpec(1, 64, "fp8"), SlidingWindowSpec(1, 64, "fp8", sliding_window=9)]
    assert [spec.num_attended_tokens(100) for spec in specs] == [100, 9]
