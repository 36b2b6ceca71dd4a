"""Every family, format and drafter starts and serves on a device whose memory the host cannot touch."""

import contextlib
import importlib
import json
from unittest import mock

import pytest
import torch
from torch.optim.adamw import adamw

import random_heads
from dry_device import DryKernels
from engine_harness import Harness
from family_harness import all_cases
from four_bit_checkpoints import VARIANTS, write_four_bit_copy
from fp8_checkpoints import write_fp8_copy
from learning_checks import small_sizes
from random_dflash import RandomDflash
from random_mtp import RandomMtp
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.compared.comparison import Comparison
from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.engine.process import loading
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS, BatchLimits
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.self_check.checks import GraphChecker
from specfleet_runtime.runner.startup import build, resource_limits
from specfleet_runtime.runner.startup.cache_size import plan_cache
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.learning import session, trainer
from specfleet_runtime.spec_decode.training import recurrent

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="a card shows these faults by itself")

CASES = all_cases()
LIMITS = BatchLimits(max_num_tokens=32, max_num_seqs=2, max_num_logits=32, max_mixed_prefill_tokens=32)
SAMPLINGS = [SamplingParams(), SamplingParams(temperature=0.8, seed=1, repetition_penalty=1.1, logprobs=2)]
CACHE_BUDGET_BYTES = 16 << 30
QUICK_VARIANTS = ("mxfp4-blocks", "modelopt-nvfp4", "gptq-act-order")
QUANTIZABLE_SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 64}


def compare_with_reference(checker, num_replays, check_overlap):
    """In place of the whole self-check. The results are wrong here, and every comparison must still be able to run."""
    with mock.patch.object(Comparison, "_is_active", property(lambda self: self._comparing)):
        assert "linear" in checker.compare_with_reference()


def serve(model, drafters=(), **settings):
    """Returns the names of the kernels that were launched. With drafters, the engine is warmed first."""
    dry = DryKernels()
    settings |= {"kv_cache_size": 16 << 20, "force_k": True}
    with (
        dry.running(),
        mock.patch.dict(BATCH_LIMITS, cuda=LIMITS),
        mock.patch.object(GraphChecker, "run", compare_with_reference),
    ):
        engine = Harness(ComparedKernels(dry), model, drafters, warm=bool(drafters), **settings).engine
        num_warm_captures = dry.num_captures
        engine.handle(RuntimeConfig(3, 0.0))
        for request_id, sampling in enumerate(SAMPLINGS):
            engine.handle(AddRequest(request_id, tuple(range(62)), 6, sampling))
        while not engine.is_idle:
            assert not any(output.error for output in engine.step())
    if drafters:
        assert dry.num_captures == num_warm_captures
    return dry.launcher.kernel_names


def slow_unless(is_quick, value):
    return pytest.param(value, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("name", [slow_unless(not case.is_variant, name) for name, case in CASES.items()])
def test_a_family(name, tmp_path):
    CASES[name].write(tmp_path)
    assert "_paged_attention_kernel" in serve(tmp_path)


@pytest.mark.parametrize("variant", [slow_unless(name in QUICK_VARIANTS, name) for name in VARIANTS])
def test_a_four_bit_format(variant, tmp_path):
    CASES["qwen3-moe"].write(tmp_path / "exact", **QUANTIZABLE_SIZES)
    skip = ["self_attn"] if variant == "mxfp4-blocks" else []
    assert "_expert_linear_kernel" in serve(write_four_bit_copy(tmp_path / "exact", variant, skip))


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_fp8_activations(name, tmp_path):
    CASES[name].write(tmp_path)
    assert "_quantize_activations_kernel" in serve(tmp_path, weights="fp8", activations="fp8")


def test_block_scaled_fp8(tmp_path):
    CASES["qwen3-moe"].write(tmp_path / "exact", **QUANTIZABLE_SIZES)
    assert "_expert_linear_kernel" in serve(write_fp8_copy(tmp_path / "exact", "fp8-blocks"))


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3.5"])
def test_an_mtp_layer(name, tmp_path):
    assert serve(RandomMtp(name, tmp_path).folder, [DrafterSettings("mtp")])


@pytest.mark.parametrize("kind", ["model", "medusa", "eagle3", "dflash"])
def test_a_drafter_beside_window_pages(kind, tiny, tmp_path):
    model = tmp_path / "model"
    head = tmp_path / "head"
    CASES["mistral-window"].write(model)
    config = json.loads((model / "config.json").read_text())
    if kind == "medusa":
        random_heads.medusa(head, config)
    elif kind == "eagle3":
        random_heads.eagle3(head, config, draft_vocab_size=240)
    elif kind == "dflash":
        head.mkdir()
        dflash = RandomDflash(config["hidden_size"], config["vocab_size"], (0, 1), draft_vocab_size=240)
        dflash.write_as_speculators(head)
    assert "_copy_slots_kernel" in serve(model, [DrafterSettings(kind, str(tiny if kind == "model" else head))])


def test_a_drafter_is_learned_and_swapped_in_with_no_new_capture(tiny):
    """Every token that the host reads is a 1, so each head is always right, and the first candidate wins."""
    adam = importlib.import_module("torch.optim.adam")
    dry = DryKernels()
    with (
        dry.running(),
        small_sizes(),
        mock.patch.dict(BATCH_LIMITS, cuda=LIMITS),
        mock.patch.multiple(session, MIN_SAMPLES_TO_START=16, NUM_TRIAL_SAMPLES=16, MIN_ROUND_STEPS=1),
        # The meta device has neither mixed precision nor a fused optimiser.
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
        mock.patch.object(recurrent, "has_bf16", return_value=False),
        mock.patch.object(trainer, "adamw", lambda *args, fused, **options: adamw(*args, capturable=True, **options)),
        mock.patch.object(adam, "_get_capturable_supported_devices", return_value=["meta"]),
    ):
        engine = Harness(dry, tiny, (), kv_cache_size=16 << 20, force_k=True, learning="train").engine
        num_warm_captures = dry.num_captures
        for request_id in range(3):
            engine.handle(AddRequest(request_id, (1, 1, 1), 20, SamplingParams(temperature=0.8)))
            while not engine.is_idle:
                engine.step()
            while engine.learn():
                pass
    assert engine.stats().learning.num_improvements == 1
    assert engine.stats().drafts > 0
    assert dry.num_captures == num_warm_captures


def test_the_device_refuses_what_cuda_would():
    dry = DryKernels()
    on_device = torch.zeros(1, 64, device=dry.device)
    with dry.running():
        with pytest.raises(AssertionError, match="x of _soft_cap_kernel is on the host"):
            dry.soft_cap(torch.zeros(1, 64), 1.0)
        with pytest.raises(AssertionError, match="on the host and on the device"):
            on_device.add_(torch.zeros(64))
        with pytest.raises(AssertionError, match="allocates or waits in a capture"):
            dry.capture(on_device.sum)


@pytest.fixture
def long_context(tmp_path):
    """A graph runner with a GPU's limits and Llama 4 Scout's context, and the size of each tensor that it made."""
    CASES["llama4-scout"].write(tmp_path)
    dry = DryKernels()
    with dry.running(), mock.patch.object(resource_limits, "cache_budget", return_value=CACHE_BUDGET_BYTES):
        settings = EngineSettings(str(tmp_path), drafters=())
        target = build._load_target(settings, dry, None)
        target.model.max_model_len = 10 << 20
        plan = plan_cache(settings, target.model, target.limits, 0, None)
        with dry.counting_bytes() as sizes:
            graph_runner = build._create_graph_runner(target, [], plan, None)
    return graph_runner, sizes


def test_the_cache_leaves_room_for_the_page_tables_of_a_context_of_millions(long_context):
    graph_runner, sizes = long_context
    assert sum(sizes) - graph_runner.cache.memory.nbytes > 1 << 30
    assert sum(sizes) == pytest.approx(CACHE_BUDGET_BYTES, abs=64 << 20)


def test_an_ordinary_request_is_not_padded_to_a_context_of_millions(long_context):
    graph_runner, _ = long_context
    batch = InputBatch()
    batch.add_tokens(Sequence([0], SamplingParams(), page_table=tuple(range(2048))), 0, 1, num_logits=1)
    assert graph_runner._padded_shape(batch, num_new_tables=1).page_table_len == 4097


def test_a_step_too_large_for_scratch_memory_is_refused_at_start_by_its_setting(tmp_path):
    """These are the heads of Qwen3.5-27B."""
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
    CASES["qwen3.5"].write(tmp_path, **heads, linear_key_head_dim=128, linear_value_head_dim=128)
    dry = DryKernels()
    with (
        dry.running(),
        mock.patch.object(GraphRunner, "_padded_tokens_and_spans", return_value=[(8192, 512)]),
        pytest.raises(StartError, match="8192 rows of a gated delta layer, but only 6695: lower maxNumBatchedTokens"),
        loading(EngineSettings(str(tmp_path))),
    ):
        Harness(dry, tmp_path, (), max_num_batched_tokens=8192, kv_cache_size=1 << 30)
