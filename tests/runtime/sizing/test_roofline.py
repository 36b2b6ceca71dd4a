import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from roofline import published_figures
from specfleet_runtime.sizing.devices import DeviceProfile, Interconnect
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_runtime.sizing.roofline import DecodeWorkload, attention_seconds, step_seconds

EXAMPLES = Path(__file__).parents[3] / "examples/sizing"
LARGE = EXAMPLES / "moe-1.8t"
SMALL = EXAMPLES / "draft-8b"
ONE_STREAM = DecodeWorkload(num_streams=1, context_len=0)
INSTANT_LINK = Interconnect(bytes_per_second=math.inf, latency_seconds=0)
MEMORY_BOUND = DeviceProfile(
    name="test",
    memory_bytes=0,
    memory_bytes_per_second=1e12,
    flops=math.inf,
    launch_seconds=0,
    link=INSTANT_LINK,
    network=INSTANT_LINK,
)


def seconds(model, device, workload, tp_size=1, pp_size=1):
    return step_seconds(PlannedModel(str(model)).partitions(tp_size, pp_size), device, workload)


def test_a_step_reads_each_weight_and_each_key_once_or_waits_for_its_arithmetic():
    num_weights = 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336) + 128256 * 4096
    kv_bytes_per_token = 131072
    num_bytes = 2 * num_weights + 3 * 1000 * kv_bytes_per_token
    assert seconds(SMALL, MEMORY_BOUND, DecodeWorkload(3, 1000, "bf16")) == pytest.approx(num_bytes / 1e12)

    compute_bound = replace(MEMORY_BOUND, flops=1e12)
    sixteen_tokens = DecodeWorkload(num_streams=8, context_len=0, tokens_per_stream=2)
    assert seconds(SMALL, compute_bound, sixteen_tokens) == pytest.approx(16 * 2 * num_weights / 1e12)


def test_a_mixture_reads_the_chosen_experts_for_one_token_and_all_for_many():
    num_total, num_active = PlannedModel(str(LARGE)).architecture.count_parameters()
    assert seconds(LARGE, MEMORY_BOUND, ONE_STREAM) == pytest.approx(2 * num_active / 1e12, rel=0.01)
    assert seconds(LARGE, MEMORY_BOUND, DecodeWorkload(128, 0)) == pytest.approx(2 * num_total / 1e12, rel=0.01)


def test_a_dense_layer_is_six_launches():
    launch_bound = replace(MEMORY_BOUND, memory_bytes_per_second=math.inf, launch_seconds=1)
    assert seconds(SMALL, launch_bound, ONE_STREAM) == 32 * 6 + 4  # The LM head takes four.


def test_a_sliding_window_bounds_what_attention_reads(tmp_path):
    config = json.loads((SMALL / "config.json").read_text()) | {"model_type": "mistral", "sliding_window": 100}
    (tmp_path / "config.json").write_text(json.dumps(config))
    partition = PlannedModel(str(tmp_path / "config.json")).partition()

    def seconds_at(context_len):
        return attention_seconds(partition, MEMORY_BOUND, DecodeWorkload(1, context_len))

    assert seconds_at(100) == pytest.approx(2 * seconds_at(50))
    assert seconds_at(9000) == seconds_at(100)


def test_tensor_ranks_divide_a_step_and_pay_for_each_gather():
    whole = seconds(SMALL, MEMORY_BOUND, ONE_STREAM)
    assert seconds(SMALL, MEMORY_BOUND, ONE_STREAM, tp_size=4) == pytest.approx(whole / 4, rel=0.01)

    one_second_links = replace(MEMORY_BOUND, link=Interconnect(bytes_per_second=1e30, latency_seconds=1))
    num_gathers = 2 * 32 + 2  # two for each layer, and one each for the embeddings and the logits
    assert seconds(SMALL, one_second_links, ONE_STREAM, tp_size=4) == pytest.approx(num_gathers, abs=0.01)


def test_a_large_batch_pays_for_two_collectives_of_one_slice_each():
    batch = DecodeWorkload(num_streams=512, context_len=0)
    num_all_reduces = 2 * 32 + 1

    one_second_links = replace(MEMORY_BOUND, link=Interconnect(bytes_per_second=1e30, latency_seconds=1))
    assert seconds(SMALL, one_second_links, batch, tp_size=8) == pytest.approx(2 * num_all_reduces + 1, abs=0.01)

    one_byte_a_second = replace(MEMORY_BOUND, link=Interconnect(bytes_per_second=1, latency_seconds=0))
    floats_per_token_and_peer = (num_all_reduces * 2 * 4096 + 128256) / 8  # the slices and the logits
    expected_bytes = 512 * 7 * floats_per_token_and_peer * 4
    assert seconds(SMALL, one_byte_a_second, batch, tp_size=8) == pytest.approx(expected_bytes, rel=0.01)


def test_pipeline_stages_divide_the_batch_and_not_the_step():
    whole = seconds(SMALL, MEMORY_BOUND, ONE_STREAM)
    assert seconds(SMALL, MEMORY_BOUND, ONE_STREAM, pp_size=2) == pytest.approx(whole)

    compute_bound = replace(MEMORY_BOUND, flops=1e9)
    half_the_streams = seconds(SMALL, compute_bound, DecodeWorkload(4, 0))
    assert seconds(SMALL, compute_bound, DecodeWorkload(8, 0), pp_size=2) == pytest.approx(half_the_streams, rel=0.1)


def test_published_figures_for_a_stated_gpu_are_predicted_within_a_third():
    ratios = [figure.predicted / figure.published for figure in published_figures()]
    assert ratios[:4] == pytest.approx([1] * 4, abs=1 / 3)


def test_fp8_activations_halve_the_arithmetic_of_the_layers_on_a_card_that_multiplies_fp8():
    stages = PlannedModel(str(SMALL), weights="fp8").partitions()
    ampere = replace(MEMORY_BOUND, flops=1e9)
    hopper = replace(ampere, multiplies_fp8=True)
    in_fp8 = replace(ONE_STREAM, activations="fp8")
    bf16_seconds = step_seconds(stages, hopper, ONE_STREAM)

    num_layer_weights = 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336)
    assert bf16_seconds - step_seconds(stages, hopper, in_fp8) == pytest.approx(num_layer_weights / 1e9)
    assert step_seconds(stages, ampere, in_fp8) == bf16_seconds
