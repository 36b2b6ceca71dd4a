"""The check at start, on the Triton kernels. The CPU tests have the faults that it must find."""

import pytest

import tiny_model
from family_harness import all_cases
from four_bit_checkpoints import write_four_bit_copy
from specfleet_api.settings import EngineSettings
from specfleet_api.stats import SelfCheck
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.gpu.backend import TritonKernels
from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.models import registry
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.self_check.checks import GraphChecker
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer

on_a_gpu = pytest.mark.skipif(bool(INTERPRETED), reason="the interpreter has no graphs, and is too slow for the check")
MIXTURE = {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Between them, these have every variant of attention, of routing and of a product's epilogue.
FAMILIES = ("deepseek-v3", "glm-4.5", "minimax-m2", "gpt-oss", "gemma4-moe", "llama4-scout", "qwen3-next")
FOUR_BIT_VARIANTS = ("mxfp4-blocks", "modelopt-nvfp4", "compressed-int4", "gptq-act-order")
NUM_PAGES = 64  # A recurrent state takes several.


def enlarge_key_biases(model):
    model.model.layers[0].self_attn.k_proj.bias.normal_(std=100)


def start(kernels, model, **settings):
    return Engine(EngineSettings(str(model), kv_cache_size=16 << 20, **settings), kernels)


def write_model(name, folder):
    if name in FAMILIES:
        all_cases()[name].write(folder)
        return folder
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 128}
    return write_four_bit_copy(tiny_model.write(folder / "exact", **MIXTURE | sizes), name)


def compare_with_reference(kernels, folder, activations="bf16"):
    """Each operation's error, as a multiple of its tolerance."""
    compared = ComparedKernels(kernels)
    load_config = LoadConfig(compared, weight_format=FP8, max_num_tokens=8, max_model_len=8, activations=activations)
    model = registry.load(Checkpoint(str(folder)), load_config)
    limits = BatchLimits(max_num_tokens=8, max_num_seqs=2, max_num_logits=8, max_mixed_prefill_tokens=8)
    graph_runner = GraphRunner(model, DeviceTokenBuffer(kernels.device), limits, NUM_PAGES, "fp8", model.vocab_size)
    checker = GraphChecker(graph_runner, compared, NUM_PAGES)
    checker.prefill()
    return checker.compare_with_reference()


@pytest.mark.parametrize(
    ("config", "activations"),
    [(MIXTURE, "bf16"), (MIXTURE, "fp8"), ({"family": "qwen2", "edit": enlarge_key_biases}, "bf16")],
    ids=["experts", "fp8-activations", "shared-key-offset"],
)
def test_the_kernels_stay_well_within_the_tolerances(kernels, tmp_path, config, activations):
    errors = compare_with_reference(kernels, tiny_model.write(tmp_path, num_hidden_layers=1, **config), activations)
    assert {"linear", "attention"} <= errors.keys()
    assert max(errors.values()) < 0.4, errors


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, *FOUR_BIT_VARIANTS])
def test_each_family_and_format_stays_within_the_tolerances(kernels, tmp_path, name):
    errors = compare_with_reference(kernels, write_model(name, tmp_path))
    assert "expert_linear" in errors
    assert max(errors.values()) < 0.5, errors


@on_a_gpu
@pytest.mark.parametrize("name", [*FAMILIES, *FOUR_BIT_VARIANTS])
def test_the_card_passes_with_each_family_and_format(kernels, tmp_path, name):
    """Small batches need few tilings, which keeps the compiling short."""
    limits = {"max_context": 200, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    assert start(kernels, write_model(name, tmp_path), weights="fp8", **limits).info.self_check == SelfCheck()


@on_a_gpu
@pytest.mark.parametrize("config", [{}, MIXTURE], ids=["dense", "experts"])
@pytest.mark.parametrize(
    ("weights", "activations", "kv_cache"),
    [("fp8", "fp8", "fp8"), ("fp8", "bf16", "fp8"), ("checkpoint", "bf16", "bf16")],
)
def test_the_card_passes_with_nothing_dropped(kernels, tmp_path, config, weights, activations, kv_cache):
    model = tiny_model.write(tmp_path, hidden_size=1024, max_position_embeddings=8192, **config)
    engine = start(kernels, model, weights=weights, activations=activations, kv_cache=kv_cache)
    assert engine.info.self_check == SelfCheck()


class RacingKernels(TritonKernels):
    """Products of 16 rows are slightly wrong, if they are launched or captured with dependent launch."""

    def linear(self, x, weight, out, add=False, norm=None):
        super().linear(x, weight, out, add, norm)
        if self.launcher.uses_dependent_launch and len(out) == 16:
            out.mul_(1.01)


@on_a_gpu
def test_graphs_that_are_captured_again_without_dependent_launch_pass(tiny):
    kernels = RacingKernels()
    if not kernels.launcher.uses_dependent_launch:
        pytest.skip("needs Hopper")
    assert start(kernels, tiny).info.self_check.dropped == ("overlap", "dependent launch")
