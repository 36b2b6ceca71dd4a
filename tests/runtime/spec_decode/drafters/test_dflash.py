"""DFlash against a plain statement of it in torch, fed with the hidden states that transformers gives."""

import random
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny_model
from engine_harness import Harness, assert_same_bits
from random_dflash import BLOCK_SIZE, RandomDflash
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.dflash import DflashDrafter
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from transformers_reference import load

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 59, 140)]
HOT = SamplingParams(temperature=5.0, seed=4)  # The shared noise decides most tokens, so even a random head is right.
HIDDEN_SIZE = 96  # It needs padding.
VOCAB_SIZE = tiny_model.CONFIG["vocab_size"]
NUM_LAYERS = 6
LONG_OUTPUT = 170
PAGE_BYTES = 160 << 10  # of the target and the head together


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"), hidden_size=HIDDEN_SIZE, num_hidden_layers=NUM_LAYERS)


@pytest.fixture(scope="module")
def plain(tiny):
    return Harness(CpuKernels(1), tiny, (), kv_cache="bf16").generate(PROMPTS, LONG_OUTPUT, 0, HOT)


def start(tiny, folder, **options):
    return Harness(CpuKernels(1), tiny, [DrafterSettings("dflash", str(folder))], kv_cache="bf16", **options)


def drafted_blocks(harness):
    """For each block that was run, probes included: the text before it, and the logits of its rows."""
    found = []
    forward_blocks = DflashDrafter._forward_blocks

    def record(drafter, groups):
        children = forward_blocks(drafter, groups)
        block_size = drafter._block_size(groups)
        logits = drafter._block_runner.logits[: len(groups) * block_size, : drafter._model.draft_vocab_size]
        for group, block in zip(groups, logits.clone().split(block_size), strict=True):
            [request] = group.requests
            found.append((request.sequence.tokens[: request.prefix_len], block))
        return children

    with mock.patch.object(DflashDrafter, "_forward_blocks", record):
        harness.generate(PROMPTS, 40, lambda step: 0 if 4 < step < 20 else 4, HOT)
    assert harness.accepted > 15
    assert len(found) > 20
    return found


def assert_same_logits(head, tiny, harness):
    target = AutoModelForCausalLM.from_pretrained(tiny).float()
    for text, logits in drafted_blocks(harness)[::3]:
        expected = head.logits(target, text, len(logits))
        assert (logits - expected).norm() < 0.12 * expected.norm()  # FP8 weights put some noise on each product.


@pytest.mark.parametrize("options", [{}, {"windows": (5, None), "has_bias": True}], ids=["plain", "window-and-biases"])
def test_the_authors_layout_gives_the_logits_of_the_paper(tiny, tmp_path, options):
    head = RandomDflash(HIDDEN_SIZE, VOCAB_SIZE, **options)
    assert_same_logits(head, tiny, start(tiny, head.write_as_authors(tmp_path, NUM_LAYERS)))


@pytest.mark.parametrize("sample_from_anchor", [False, True])
def test_the_layout_of_speculators_gives_them_over_its_draft_vocabulary(tiny, tmp_path, sample_from_anchor):
    head = RandomDflash(HIDDEN_SIZE, VOCAB_SIZE, draft_vocab_size=240)
    folder = head.write_as_speculators(tmp_path, sample_from_anchor=sample_from_anchor)
    assert_same_logits(head, tiny, start(tiny, folder))


@pytest.mark.parametrize("async_output", [False, True], ids=["sync", "async"])
def test_the_bits_stay_the_same_through_swaps_and_shared_prefixes(tiny, plain, tmp_path, async_output):
    folder = RandomDflash(HIDDEN_SIZE, VOCAB_SIZE).write_as_authors(tmp_path, NUM_LAYERS)
    sizes = {"limits": BatchLimits(30, 3, 24, 9), "kv_cache_size": 6 * PAGE_BYTES, "swap_size": 2 << 20}
    harness = start(tiny, folder, async_output=async_output, **sizes)
    assert_same_bits(harness.generate(PROMPTS, LONG_OUTPUT, lambda step: step // 5 % 6, HOT, tenant="a"), plain)
    again = harness.generate(PROMPTS[2:] * 2, LONG_OUTPUT, 15, HOT, tenant="a")
    assert_same_bits(again, plain[2:] * 2)
    assert again[1].cached == 128

    stats = harness.engine.stats()
    assert stats.swaps
    assert harness.accepted > 100
    assert stats.accepted_by_depth[3] > 0 == stats.accepted_by_depth[BLOCK_SIZE - 1]


@pytest.fixture(scope="module")
def load_drafter(tiny):
    model = load(tiny, max_num_tokens=16)
    token_buffer = DeviceTokenBuffer(torch.device("cpu"))
    target = TargetModel(Checkpoint(str(tiny)), model, token_buffer, BatchLimits(16, 4, 8, 4), "bf16")
    return lambda folder: DflashDrafter.load(DrafterSettings("dflash", str(folder)), target)


def test_without_layer_ids_it_reads_layers_that_are_spaced_as_the_authors_space_them(load_drafter, tmp_path):
    head = RandomDflash(HIDDEN_SIZE, VOCAB_SIZE, target_layer_ids=(0, 0))
    folder = head.write_as_authors(tmp_path, NUM_LAYERS, dflash_config={"mask_token_id": 5})
    assert load_drafter(folder).hidden_state_layers == (2, 4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"speculators_model_type": "dspark"}, "dspark"),
        ({"dflash_config": {"mask_token_id": 5, "conv_kernel_size": 4}}, "conv_kernel_size in dflash_config"),
        ({"dflash_config": {"mask_token_id": 5, "attention_sink_bias": True}}, "attention_sink_bias = True"),
        ({"dflash_config": {}}, "mask_token_id = None"),
        ({"dflash_config": {"mask_token_id": 258}}, "mask_token_id, 258, is outside"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 6]}}, r"reads the layers \[1, 6\]"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1]}}, "fc.weight has the shape"),
        ({"num_target_layers": 36}, "num_target_layers = 36, and this model's is 6"),
        ({"vocab_size": 300}, "made for a vocabulary of 300"),
        ({"block_size": 1}, "block_size = 1"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window = None"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"attention_bias": False}, "k_proj.bias"),
    ],
)
def test_what_a_head_says_and_we_do_not_honour_is_refused_by_name(load_drafter, tmp_path, changes, cause):
    folder = RandomDflash(HIDDEN_SIZE, VOCAB_SIZE, has_bias=True).write_as_authors(tmp_path, NUM_LAYERS, **changes)
    with pytest.raises(StartError, match=f"cannot be loaded as dflash: .*{cause}"):
        load_drafter(folder)
