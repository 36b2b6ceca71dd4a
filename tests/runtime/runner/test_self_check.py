"""The check of a GPU's graphs at start, on CPU kernels that stand in for a sound or a faulty card."""

from unittest import mock

import pytest
import torch

import tiny_model
from family_harness import all_cases
from faulty_kernels import RACES, Card, WrongOperation
from four_bit_checkpoints import write_four_bit_copy
from overlap_checks import SAMPLINGS, prompt
from specfleet_api.pod import Exit, NodeError, StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_api.stats import EngineStats, LearningStats, SelfCheck
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import PAGE_SIZE
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.models import registry
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.self_check.checks import GraphChecker
from specfleet_runtime.runner.self_check.fallback import run_self_check
from specfleet_runtime.runner.startup import build
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.spec_decode.drafters.heads.ops import warm_and_time

MIXTURE = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.fixture
def start(monkeypatch):
    def start(kernels, model, **settings):
        if isinstance(kernels, Card):
            monkeypatch.setattr(build, "DeviceTokenBuffer", kernels.token_buffer)
        return Engine(EngineSettings(str(model), **{"kv_cache_size": 4 << 20} | settings), kernels)

    return start


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("mixture"), **MIXTURE)


def generate(engine):
    """Each request's tokens and log-probabilities."""
    for request_id, sampling in enumerate(SAMPLINGS):
        engine.handle(AddRequest(request_id, prompt(request_id, 70), 40, sampling))
    outputs = {}
    while not engine.is_idle:
        for output in engine.step():
            outputs.setdefault(output.request_id, []).extend(zip(output.tokens, output.logprobs, strict=True))
    return outputs


@pytest.fixture(scope="module")
def expected_outputs(tiny):
    return generate(Engine(EngineSettings(str(tiny), kv_cache_size=4 << 20), CpuKernels(1)))


def test_a_cpu_is_not_checked(start, tiny):
    kernels = CpuKernels(1)
    engine = start(kernels, tiny)
    assert engine.info.self_check is None
    assert engine.runner.graph_runner.model.load_config.kernels is kernels


def test_a_sound_card_keeps_everything_and_the_check_leaves_no_trace(start, tiny, expected_outputs):
    card = Card()
    engine = start(card, tiny)
    assert engine.info.self_check == SelfCheck()
    assert engine.runner.overlap.enabled
    assert card.dependent_launch
    stats = engine.stats()
    assert stats == EngineStats(k=stats.k, break_even=stats.break_even, learning=LearningStats())
    assert generate(engine) == expected_outputs


def test_a_card_that_fails_only_in_overlapped_steps_serves_without_them(start, tiny, expected_outputs):
    card = Card(race=RACES["when overlapped"])
    engine = start(card, tiny)
    assert engine.info.self_check.dropped == ("overlap",)
    assert "overlapped steps differ" in engine.info.self_check.failure
    assert card.dependent_launch
    assert generate(engine) == expected_outputs


def test_a_card_that_traces_accepted_paths_wrongly_serves_without_overlap(start, tiny, monkeypatch):
    monkeypatch.setattr(torch, "cummax", lambda rows, dim, out: (out[0].copy_(rows), out[1]))
    assert start(Card(), tiny).info.self_check.dropped == ("overlap",)


def test_a_card_that_does_not_move_accepted_keys_and_values_is_refused(start, tiny):
    card = Card(dependent_launch=False)
    card.copy_slots = lambda *arguments: None
    with pytest.raises(NodeError, match="steps with drafts differ from plain steps"):
        start(card, tiny)


@pytest.mark.parametrize(
    ("race", "symptom"),
    [
        (lambda launch: launch.dependent and launch.rows == 24, "bits depend on its batch"),
        (lambda launch: launch.dependent and launch.number > 400 and launch.rows == 1, "replays of one graph differ"),
    ],
)
def test_a_card_that_fails_in_dependent_launches_captures_again(start, tiny, expected_outputs, race, symptom):
    card = Card(race=race)
    engine = start(card, tiny, drafters=(DrafterSettings("model", str(tiny)),))
    assert engine.info.self_check.dropped == ("overlap", "dependent launch")
    assert symptom in engine.info.self_check.failure
    assert not engine.runner.overlap.enabled
    replayed = []
    card.race = replayed.append
    assert generate(engine) == expected_outputs
    assert replayed
    assert not any(launch.dependent for launch in replayed)


def test_a_card_that_still_fails_is_the_fault_of_its_node(start, tiny):
    with pytest.raises(NodeError, match="even without overlap and dependent launch: a row's bits depend"):
        start(Card(race=RACES["always"]), tiny)


def test_a_card_with_nothing_to_drop_gets_no_second_chance(start, tiny):
    once = Card(race=lambda launch: 300 <= launch.number < 310, dependent_launch=False)
    with pytest.raises(NodeError, match="failed its self-check: "):
        start(once, tiny)


@pytest.mark.parametrize(
    "operation",
    [
        "embed",
        "norm",
        "linear",
        "route_to_experts",
        "expert_linear",
        "combine_experts",
        "rope_and_cache",
        "attention",
        "sample",
    ],
)
def test_an_operation_that_is_wrong_in_every_bucket_is_named(start, mixture, operation):
    with pytest.raises(NodeError, match=rf"differ from FP32 torch \({operation} is off by"):
        start(WrongOperation(operation), mixture, weights="fp8")


def test_damaged_weights_are_not_blamed_on_the_card(start, tmp_path):
    model = tiny_model.write(tmp_path, edit=lambda model: model.model.layers[1].mlp.up_proj.weight.fill_(torch.nan))
    with pytest.raises(StartError, match="its weights or its config are damaged") as refusal:
        start(Card(), model)
    assert refusal.value.code == Exit.MISCONFIGURED


@pytest.mark.parametrize(
    "settings", [{"max_context": 2}, {"max_context": 17}, {"kv_cache_size": 20_000}, {"max_num_batched_tokens": 32}]
)
def test_the_check_fits_the_shortest_context_and_a_cache_of_one_page(start, tiny, settings):
    assert start(Card(), tiny, **settings).info.self_check == SelfCheck()


class CardWithBuckets(Card):
    """Pads as a GPU does, and notes the rows and the page tables' length of each pass that it captures or runs."""

    def __init__(self):
        super().__init__()
        self.captured = []
        self.run = set()

    def padded_size(self, count):
        if count < 128:
            return 1 << (count - 1).bit_length()
        return cdiv(count, 128) * 128

    def attention(self, qkv, metadata, *arguments):
        super().attention(qkv, metadata, *arguments)
        size = (len(qkv), metadata.page_tables.shape[1])
        self.captured.append((*size, len(metadata.page_tables), metadata.max_query_len))
        self.run_torch_op(lambda: self.run.add(size))


def test_with_a_gpus_limits_the_check_runs_the_graphs_that_serve_in_every_size_class(tmp_path):
    card = CardWithBuckets()
    folder = tiny_model.write(tmp_path, num_hidden_layers=1, max_position_embeddings=8192)
    limits = BATCH_LIMITS["cuda"]
    model = registry.load(Checkpoint(str(folder)), LoadConfig(ComparedKernels(card), BF16, limits.max_num_tokens))
    graph_runner = GraphRunner(model, DeviceTokenBuffer(card.device), limits, 8, "fp8", model.vocab_size)
    graph_runner.warm()
    warmed = set(card.captured)
    assert len(warmed) < 256  # Each graph lengthens the start.
    card.run.clear()
    assert run_self_check(graph_runner, num_pages=8, will_overlap=True, process_group=None) == SelfCheck()
    assert set(card.captured) == warmed
    assert {rows for rows, _ in card.run} >= {2**power for power in range(8)} | {limits.max_num_tokens}
    assert {pages for _, pages in card.run} == {64, 129}


def test_a_draft_head_is_warmed_in_every_bucket_so_that_no_step_captures_a_graph():
    card = CardWithBuckets()
    target = mock.Mock()
    target.model.load_config.kernels = card
    sizes = []
    warm_and_time(sizes.append, max_rows=1000, target=target)
    assert set(map(card.padded_size, sizes)) == set(map(card.padded_size, range(1, 1001)))
    assert max(sizes) == 1000


def tie_experts(model):
    """Three experts tie exactly, and three more nearly."""
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router[1:3] = router[0]
        router[4:] = router[3] * 1.004


def enlarge_key_biases(model):
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.normal_(std=100)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({**MIXTURE, "edit": tie_experts}, {"weights": "fp8"}),
        ({**MIXTURE, "hidden_size": 192}, {"weights": "fp8", "activations": "fp8"}),
        ({"family": "qwen2", "edit": enlarge_key_biases}, {"kv_cache": "fp8"}),
        ({"family": "qwen2", "edit": enlarge_key_biases}, {"kv_cache": "bf16"}),
        ({"family": "mistral", "sliding_window": 40, "hidden_size": 72, "head_dim": 80}, {"weights": "fp8"}),
        pytest.param(None, {"weights": "fp8", "kv_cache_size": 8 << 20}, marks=[pytest.mark.hub, pytest.mark.slow]),
    ],
    ids=["tied-experts", "fp8-activations", "shared-key-offset", "large-scores", "window-and-padding", "real-weights"],
)
def test_sound_kernels_stay_well_within_the_tolerances(start, tmp_path, monkeypatch, config, settings):
    monkeypatch.setattr(ComparedKernels, "forget_samples", lambda _: None)
    model = tiny_model.write(tmp_path, **config) if config else "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine = start(Card(), model, **settings)
    assert engine.info.self_check == SelfCheck()
    graph_runner = engine.runner.graph_runner
    checker = GraphChecker(graph_runner, graph_runner.model.load_config.kernels, engine.info.kv_tokens // PAGE_SIZE)
    checker.prefill()
    errors = checker.compare_with_reference()
    assert errors.keys() >= {"embed", "norm", "linear", "rope_and_cache", "attention", "sample"}
    assert max(errors.values()) < 0.4, errors


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name, marks=[pytest.mark.slow] * case.is_variant) for name, case in all_cases().items()],
)
def test_a_sound_card_passes_with_every_family(start, tmp_path, case):
    case.write(tmp_path)
    engine = start(Card(), tmp_path, weights="fp8", max_context=200, max_num_seqs=8, kv_cache_size=16 << 20)
    assert engine.info.self_check == SelfCheck()


@pytest.mark.parametrize("variant", ["mxfp4-blocks", "modelopt-nvfp4", "awq", "gptq-act-order"])
def test_a_sound_card_passes_with_4_bit_weights(start, tmp_path, variant):
    exact = tiny_model.write(tmp_path / "exact", **MIXTURE | {"hidden_size": 128, "moe_intermediate_size": 128})
    engine = start(Card(), write_four_bit_copy(exact, variant), max_context=200, max_num_seqs=8)
    assert engine.info.self_check == SelfCheck()
    assert engine.info.weights != "bf16"
