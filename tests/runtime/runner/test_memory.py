"""A prefix cache hit changes no bit, and decoding allocates nothing."""

import json
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import random_heads
from engine_harness import Harness, assert_same_bits
from learning_checks import random_head
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.learning.snapshot import Snapshot

SEEDED = SamplingParams(temperature=0.8, seed=3)
PROMPT = random.Random(0).choices(range(256), k=3 * PAGE_SIZE)
FP8_NAN = 0x7F


class AllocationRecorder(TorchDispatchMode):
    """Records each torch operation that returns memory which it was not given."""

    def __init__(self):
        super().__init__()
        self.allocating_operations = set()
        self.num_operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = storages_of((args, kwargs))
        result = function(*args, **kwargs or {})
        self.num_operations += 1
        if storages_of(result) - given:
            self.allocating_operations.add(str(function))
        return result


def storages_of(values):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


def self_drafting(tiny):
    return Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny)), DrafterSettings("suffix")])


def fill_with_nan(kv_cache):
    for tensor in kv_cache.page_tensors:
        tensor.fill_(FP8_NAN if tensor.dtype == torch.uint8 else torch.nan)


def test_a_prefix_hit_in_a_cache_full_of_nan_equals_a_cold_run_and_drafts_as_well(tiny):
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))])
    runner = harness.engine.runner
    fill_with_nan(runner.graph_runner.cache)
    fill_with_nan(runner._speculator._drafters[0]._graph_runner.cache)

    cold = harness.generate([PROMPT], 100, k=5, sampling=SEEDED, tenant="a")
    num_accepted_cold = harness.accepted
    warm = harness.generate([PROMPT], 100, k=5, sampling=SEEDED, tenant="a")
    num_accepted_warm = harness.accepted - num_accepted_cold

    assert_same_bits(warm, cold)
    assert cold[0].cached == 0
    assert warm[0].cached == 2 * PAGE_SIZE
    assert num_accepted_warm > 0.9 * num_accepted_cold > 40


@pytest.mark.parametrize("k", [0, 5])
def test_the_next_turn_of_a_chat_reuses_the_last_output_with_the_same_bits(tiny, k):
    harness = self_drafting(tiny)
    (first,) = harness.generate([PROMPT[:70]], 150, k, SEEDED, tenant="a")
    num_accepted_before = harness.accepted

    next_turn = PROMPT[:70] + first.tokens + PROMPT[:9]
    warm = harness.generate([next_turn], 40, k=5, sampling=SEEDED, tenant="a")
    assert warm[0].cached >= 2 * PAGE_SIZE
    assert harness.accepted - num_accepted_before > 20
    assert_same_bits(warm, harness.generate([next_turn], 40, k=0, sampling=SEEDED))


def test_the_completions_of_one_prompt_share_its_pages_and_differ(tiny):
    harness = self_drafting(tiny)
    samplings = [SamplingParams(temperature=1, seed=3, choice_index=index) for index in range(3)]
    outputs = harness.generate([PROMPT] * 3, 20, k=3, sampling=samplings, tenant="a")
    assert [output.cached for output in outputs] == [0, 2 * PAGE_SIZE, 2 * PAGE_SIZE]
    assert len({tuple(output.tokens) for output in outputs}) == 3
    assert_same_bits(outputs, harness.generate([PROMPT] * 3, 20, k=0, sampling=samplings))


@pytest.mark.parametrize("async_output", [False, True], ids=["sync", "async"])
def test_the_steady_decode_loop_allocates_no_tensor_memory(tiny, tmp_path, async_output):
    config = json.loads((tiny / "config.json").read_text())
    random_heads.medusa(tmp_path / "medusa", config)
    random_heads.eagle3(tmp_path / "eagle3", config, 200, norm_before_residual=True, fc_norm=True, norm_output=True)
    drafters = [
        DrafterSettings("suffix"),
        DrafterSettings("model", str(tiny)),
        DrafterSettings("medusa", str(tmp_path / "medusa")),
        DrafterSettings("eagle3", str(tmp_path / "eagle3")),
    ]
    harness = Harness(CpuKernels(1), tiny, drafters, async_output=async_output, learning="train")
    slot = harness.engine.learner._slot
    slot.install(Snapshot(random_head(slot.config, seed=0)))
    engine = harness.engine

    with_rules = SamplingParams(
        temperature=0.8,
        top_p=0.9,
        top_k=20,
        repetition_penalty=1.1,
        logprobs=3,
        min_tokens=400,
        grammar="start: /[a-z ]+/",
    )
    prompt = tuple(PROMPT[:50])
    requests = [
        AddRequest(0, prompt, 400, with_rules, stop_tokens=frozenset([257])),
        AddRequest(1, prompt, 400, SamplingParams()),
        AddRequest(2, prompt, 400, SEEDED),
    ]
    for request in requests:  # Each is run until it has its first token.
        engine.handle(request)
        while request.request_id not in [output.request_id for output in engine.step()]:
            assert not engine.is_idle
    num_accepted_before = harness.accepted

    served_ids = set()
    with AllocationRecorder() as recorder:
        for _ in range(30):
            served_ids.update(output.request_id for output in engine.step())
    assert not recorder.allocating_operations
    assert recorder.num_operations > 0
    assert served_ids == {0, 1, 2}
    assert harness.accepted > num_accepted_before + 30


def test_a_swap_pool_larger_than_memory_is_refused(tiny):
    with pytest.raises(StartError, match=r"swap pool of 1048576\.00 GiB does not fit"):
        Harness(CpuKernels(1), tiny, swap_size=1 << 50)
