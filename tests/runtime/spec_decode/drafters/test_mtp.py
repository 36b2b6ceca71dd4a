"""Each family's MTP layer against transformers' own decoder layer, and when an engine drafts with it."""

import logging
import random
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_harness import Harness, assert_same_bits
from four_bit_checkpoints import write_four_bit_copy
from fp8_checkpoints import write_fp8_copy
from random_mtp import RandomMtp
from ranks import sharded
from roofline import loaded_bytes
from specfleet_api.pod import StartError
from specfleet_api.settings import DEFAULT_DRAFTERS, DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_runtime.spec_decode.drafters.interface import ROOT
from specfleet_runtime.spec_decode.drafters.mtp import MtpDrafter

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 59, 140)]
HOT = SamplingParams(temperature=5.0, seed=4)  # The shared noise decides most tokens, so even a random layer is right.
LONG_OUTPUT = 170
QUANTIZABLE_SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
MTP = DrafterSettings("mtp")
FAMILIES = [
    "deepseek-v3",
    "glm-4.5-air-odd",
    "qwen3.5",
    pytest.param("qwen3.5-moe", marks=pytest.mark.slow),
    pytest.param("qwen3-next", marks=pytest.mark.slow),
    pytest.param("minimax-m2", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: RandomMtp(family, tmp_path_factory.mktemp("mtp")))


def drafter_names(harness):
    return [type(drafter).__name__ for drafter in harness.engine.runner._speculator._drafters]


def assert_drafts_with_the_right_logits(harness, mtp):
    """Records the committed text, the draft tokens after it, and the layer's logits, for each node that it expands."""
    found = []
    predict_children = MtpDrafter.predict_children

    def record(drafter, groups, depth):
        children = predict_children(drafter, groups, depth)
        for (group, node), [row] in drafter._output_rows.items():
            [request] = group.requests
            path = []
            while node != ROOT:
                path.insert(0, group.nodes[node].token)
                node = group.nodes[node].parent
            logits = drafter._graph_runner.logits[row, : harness.engine.info.vocab_size].clone()
            found.append((request.sequence.tokens[: request.prefix_len], path, logits))
        return children

    with mock.patch.object(MtpDrafter, "predict_children", record):
        outputs = harness.generate(PROMPTS, 30, lambda step: 0 if 4 < step < 16 else 3, HOT)
    assert harness.accepted > 10

    sample = random.Random(0).sample([node for node in found if len(node[1]) <= 2], 16)
    assert any(path for _, path, _ in sample)
    errors = []
    for text, path, logits in sample:
        expected = mtp.logits(text, path)
        errors.append(float((logits - expected).norm() / expected.norm()))
    assert sorted(errors)[-3] < 0.04  # Rounding may send a token or two to another expert.
    return outputs


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_logits_of_the_familys_own_layer_and_changes_no_bit(written, family):
    mtp = written(family)
    harness = Harness(CpuKernels(1), mtp.folder, [MTP], kv_cache="bf16")
    outputs = assert_drafts_with_the_right_logits(harness, mtp)
    assert_same_bits(outputs, Harness(CpuKernels(1), mtp.folder, (), kv_cache="bf16").generate(PROMPTS, 30, 0, HOT))


@pytest.mark.parametrize(
    ("family", "async_output", "swap_size"),
    [("deepseek-v3", True, 4 << 20), ("glm-4.5-air-odd", False, 0), ("qwen3.5", True, 4 << 20)],
)
def test_the_bits_stay_the_same_through_preemption_and_shared_prefixes(written, family, async_output, swap_size):
    folder = written(family).folder
    roomy = Harness(CpuKernels(1), folder, [MTP], kv_cache_size=4 << 20)
    plain = roomy.generate(PROMPTS, LONG_OUTPUT, 0, HOT)

    options = {"limits": BatchLimits(30, 3, 24, 9), "async_output": async_output, "swap_size": swap_size}
    harness = Harness(CpuKernels(1), folder, [MTP], kv_cache_size=tight_cache_size(roomy), **options)
    assert_same_bits(harness.generate(PROMPTS, LONG_OUTPUT, lambda step: step // 5 % 6, HOT, tenant="a"), plain)

    # A recurrent state is cached only if there are pages to spare.
    again = [roomy.generate(PROMPTS[2:], LONG_OUTPUT, 5, HOT, tenant="b")[0] for _ in range(2)]
    assert_same_bits(again, plain[2:] * 2)
    assert again[1].cached == 128

    stats = harness.engine.stats()
    assert stats.preemptions
    assert bool(stats.swaps) == bool(swap_size)
    assert harness.accepted > 150


def tight_cache_size(harness):
    """Enough for the longest request and a little more, so that the others have to make room for it."""
    runner = harness.engine.runner
    cache = runner.graph_runner.cache
    bytes_per_page = sum(tensor[:, 0].nbytes for tensor in runner.swap._cache_tensors)
    return (cache.layout.num_pages_for(len(PROMPTS[-1]) + LONG_OUTPUT) + 1) * bytes_per_page


@pytest.mark.parametrize("family", ["deepseek-v3", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_tensor_ranks_each_run_their_part_of_it(written, family):
    mtp = written(family)
    with sharded(mtp.folder, 2, 1, [MTP], kv_cache="bf16") as harness:
        outputs = assert_drafts_with_the_right_logits(harness, mtp)
        assert_same_bits(outputs, harness.generate(PROMPTS, 30, 0, HOT))

        harness.engine.runner.token_buffer.async_output = True
        accepted_before = harness.accepted
        assert_same_bits(harness.generate(PROMPTS, 30, 5, HOT), outputs)
        assert harness.accepted - accepted_before > 20


@pytest.mark.parametrize(
    ("write_copy", "variant"),
    [(write_fp8_copy, "fp8-blocks"), (write_four_bit_copy, "modelopt-nvfp4"), (write_four_bit_copy, "compressed-int4")],
)
def test_a_quantised_layer_drafts_as_its_dequantised_values_do_in_the_planned_bytes(tmp_path, write_copy, variant):
    mtp = RandomMtp("glm-4.5-air-odd", tmp_path / "exact", **QUANTIZABLE_SIZES)
    folder = write_copy(mtp.folder, variant)
    mtp.reload_weights()

    harness = Harness(CpuKernels(1), folder, [MTP], kv_cache="bf16")
    outputs = assert_drafts_with_the_right_logits(harness, mtp)
    assert_same_bits(outputs, harness.generate(PROMPTS, 30, 0, HOT))

    [drafter] = harness.engine.runner._speculator._drafters
    [planned] = PlannedModel(str(folder)).mtp_partitions(tp_size=1)
    target = harness.engine.runner.graph_runner.model
    target_bytes = loaded_bytes(target)
    target.mtp = drafter._graph_runner.model  # `loaded_bytes` counts whatever a model refers to.
    assert planned.weight_bytes == loaded_bytes(target) - target_bytes
    assert page_bytes(planned.kv_cache_specs("fp8")) == drafter.page_bytes


def test_it_shares_the_models_lm_head(written):
    harness = Harness(CpuKernels(1), written("deepseek-v3").folder, [MTP])
    [drafter] = harness.engine.runner._speculator._drafters
    assert drafter._graph_runner.model._lm_head._linear is harness.engine.runner.graph_runner.model.lm_head._linear


def test_it_is_on_by_default_where_it_is_stored_and_off_if_other_drafters_are_named(written):
    folder = written("glm-4.5-air-odd").folder
    assert drafter_names(Harness(CpuKernels(1), folder, DEFAULT_DRAFTERS)) == ["MtpDrafter", "SuffixDrafter"]
    assert drafter_names(Harness(CpuKernels(1), folder, [DrafterSettings("suffix")])) == ["SuffixDrafter"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name: None if ".layers.2." in name else name, "lack its MTP layer"),
        (lambda name: None if ".hnorm." in name else name, "its weights lack model.layers.2.hnorm"),
        (lambda name: name.replace("2.input_layernorm", "2.indexer"), "model.layers.2.indexer"),
    ],
    ids=["absent", "incomplete", "unknown-part"],
)
def test_a_layer_that_cannot_be_used_steps_aside_unless_it_was_asked_for(tmp_path, caplog, change, cause):
    file = RandomMtp("glm-4.5-air-odd", tmp_path).folder / "model.safetensors"
    save_file({change(name): torch.clone(tensor) for name, tensor in load_file(file).items() if change(name)}, file)

    with caplog.at_level(logging.INFO):
        assert drafter_names(Harness(CpuKernels(1), tmp_path, DEFAULT_DRAFTERS)) == ["SuffixDrafter"]
    assert cause in caplog.text
    with pytest.raises(StartError, match=cause):
        Harness(CpuKernels(1), tmp_path, [MTP])


@pytest.mark.parametrize("family", ["deepseek-v3", "qwen3.5"])
def test_it_steps_aside_if_the_context_fits_the_cache_only_without_it(written, family, caplog):
    folder = written(family).folder
    cache = Harness(CpuKernels(1), folder, [], max_context=200).engine.runner.graph_runner.cache
    bytes_per_page = sum(tensor[:, 0].nbytes for tensor in cache.page_tensors)
    settings = {"max_context": 200, "kv_cache_size": cache.layout.num_pages_for(200) * bytes_per_page}

    assert drafter_names(Harness(CpuKernels(1), folder, DEFAULT_DRAFTERS, **settings)) == ["SuffixDrafter"]
    assert "a context of 200 tokens needs" in caplog.text
    with pytest.raises(StartError, match="a context of 200 tokens needs"):
        Harness(CpuKernels(1), folder, [MTP], **settings)


def test_it_steps_aside_if_its_weights_would_take_the_memory_of_the_cache(written, monkeypatch, caplog):
    folder = written("deepseek-v3").folder
    cache_bytes = 4 << 20
    [layer] = PlannedModel(str(folder)).mtp_partitions(tp_size=1)

    def drafters_with(spare_bytes):
        monkeypatch.setattr(resource_limits, "spare_memory", lambda **_: spare_bytes)
        return drafter_names(Harness(CpuKernels(1), folder, DEFAULT_DRAFTERS, kv_cache_size=cache_bytes))

    assert drafters_with(cache_bytes + layer.weight_bytes) == ["MtpDrafter", "SuffixDrafter"]
    assert drafters_with(cache_bytes + layer.weight_bytes - 1) == ["SuffixDrafter"]
    assert "does not fit" in caplog.text


def test_it_is_refused_for_a_family_that_has_none(tiny):
    with pytest.raises(StartError, match="has no MTP layer"):
        Harness(CpuKernels(1), tiny, [MTP])


def test_it_steps_aside_for_a_pipeline_unless_it_was_asked_for(written, caplog):
    folder = written("glm-4.5-air-odd").folder
    with caplog.at_level(logging.INFO), sharded(folder, 1, 2, DEFAULT_DRAFTERS) as harness:
        assert drafter_names(harness) == ["SuffixDrafter"]
    assert "pipeline" in caplog.text
    with pytest.raises(StartError, match="'mtp' reads the target's layers"):
        Harness(CpuKernels(1), folder, [MTP], pipeline_parallel=2)
