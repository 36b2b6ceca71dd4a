"""Models with window pages or state pages, through the whole engine on the Triton kernels."""

import random

import pytest
import torch

from engine_harness import FallibleOracle, Harness, assert_same_bits
from family_harness import all_cases
from specfleet_api.settings import EngineSettings
from specfleet_api.stats import SelfCheck
from specfleet_kernels.gpu.numerics import INTERPRETED
from specfleet_kernels.reference import ReferenceKernels
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.sampling.params import SamplingParams

SEEDED = SamplingParams(temperature=0.8, seed=11)
ONE_HEAD = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
MODELS = {
    "states": (
        "qwen3.5",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
        },
    ),
    "windows": ("mistral", {"sliding_window": 9}),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    case, changes = MODELS[request.param]
    all_cases()[case].write(tmp_path, **ONE_HEAD, **changes)
    return tmp_path


def test_drafts_and_a_reused_prefix_keep_the_bits_whatever_the_pages_held_before(kernels, model):
    """A page that held a state may hold any bytes when it next serves for keys and values, and the other way round."""
    prompts = [random.Random(0).choices(range(256), k=65), [7, 8]]
    oracle = FallibleOracle()
    harness = Harness(kernels, model, [oracle], warm=not INTERPRETED)
    harness.engine.runner.graph_runner.cache.memory.fill_(0xFF)  # This is NaN in every type.
    plain = [harness.generate([prompt], 5, 0, SEEDED, tenant="a")[0] for prompt in prompts]

    oracle.texts = [prompt + output.tokens for prompt, output in zip(prompts, plain, strict=True)]
    drafted = harness.generate(prompts, 5, 3, SEEDED, tenant="a")
    assert_same_bits(drafted, plain)
    assert drafted[0].cached == 64
    assert harness.accepted > 0

    [expected] = Harness(ReferenceKernels(), model, [], warm=False).generate(prompts[:1], 1, 0, SEEDED)
    torch.testing.assert_close(plain[0].logits[0], expected.logits[0], rtol=0, atol=0.15)


@pytest.mark.skipif(bool(INTERPRETED), reason="the interpreter has no graphs, and is too slow for the check")
def test_the_card_passes_the_self_check_with_nothing_dropped(kernels, model):
    engine = Engine(EngineSettings(str(model), kv_cache_size=16 << 20), kernels)
    assert engine.info.self_check == SelfCheck()
