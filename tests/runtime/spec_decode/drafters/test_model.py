"""A draft model computes only what pays, one forward pass at a time, and probes go on when nothing pays."""

from unittest import mock

import pytest

import tiny_model
from draft_trees import chain
from engine_harness import GREEDY, SUFFIX, Harness, assert_same_bits
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.engine.admission import SLO_FRACTION
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS
from specfleet_runtime.runner.cost_model import CostCorrection, CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sampling.truncation import DraftTruncation
from specfleet_runtime.spec_decode.drafters.interface import Drafter, DraftProposal
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN
from specfleet_runtime.spec_decode.scoring import Draft

MAX_NUM_TOKENS = BATCH_LIMITS["cpu"].max_num_tokens
MAX_STEP_SECONDS = 1.3  # The harness prices the target's pass at about one second.


@pytest.fixture
def harness(tiny):
    """The model drafts for itself, so every draft is right."""
    return Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))], k=0, weights="fp8")


def set_draft_model_costs(harness, fixed_seconds=0.0, seconds_per_token=0.0):
    costs = CostModel(tuple(fixed_seconds + seconds_per_token * count for count in range(MAX_NUM_TOKENS + 1)))
    harness.engine.runner._speculator._drafters[0]._cost_model = costs
    return costs


def serve(engine, prompts, max_tokens, k):
    """Returns how many tokens the draft model caught up on in each step. `k` may be a function of the step."""
    launch = GraphRunner.launch
    caught_up = []

    def count_and_launch(graph_runner, batch):
        if graph_runner is not engine.runner.graph_runner:
            caught_up[-1] += len(batch.input_ids) - len(batch.logits_indices)
        launch(graph_runner, batch)

    for request_id, prompt in enumerate(prompts):
        engine.handle(AddRequest(request_id, prompt, max_tokens, GREEDY))
    with mock.patch.object(GraphRunner, "launch", count_and_launch):
        while not engine.is_idle:
            engine.handle(RuntimeConfig(k(len(caught_up)) if callable(k) else k, min_acceptance=0.0))
            caught_up.append(0)
            engine.step()
    return caught_up


def start_request_under_slo(engine, k):
    engine.handle(RuntimeConfig(k, min_acceptance=0.0, time_per_token=MAX_STEP_SECONDS / SLO_FRACTION))
    engine.handle(AddRequest(0, (7,) * 90, 200, GREEDY))


def test_at_k_0_it_tracks_one_sequence_of_many_and_probes_are_still_accurate(harness):
    caught_up = serve(harness.engine, [(token,) * 300 for token in range(8)], 100, k=0)
    assert sum(caught_up) < 3 * 400
    assert max(caught_up) <= 2 * MAX_NUM_TOKENS
    probes = harness.engine.stats().probes
    assert probes.matched == probes.count > 10


@pytest.mark.parametrize("async_output", [False, True])
@pytest.mark.parametrize("k", [0, 5])
def test_probes_propose_what_drafts_at_their_positions_would_have(tiny, tmp_path, k, async_output):
    drafters = [DrafterSettings("model", str(tiny_model.write(tmp_path, seed=1)))]
    score = Draft.score
    probed = {}  # the first level's tokens, by position
    drafted = {}

    def record_and_score(draft, probes):
        _, nodes = draft.proposals[0]
        first_levels = probed if draft.probe_costs else drafted
        first_levels[draft.request.prefix_len] = [draft.resolve(node.token) for node in nodes[:NUM_CHILDREN]]
        return score(draft, probes)

    def generate(k):
        harness = Harness(CpuKernels(1), tiny, drafters, async_output=async_output, force_k=True)
        with mock.patch.object(Draft, "score", record_and_score):
            harness.generate([[7] * 20], 150, k, SamplingParams(temperature=1.0, seed=3))
        return harness.engine.stats().probes

    probes = generate(k)
    generate(1)
    positions = probed.keys() & drafted.keys()
    assert len(positions) > 15
    assert all(probed[position] == drafted[position] for position in positions)
    assert 0 < probes.matched < probes.count


def test_short_outputs_are_probed_at_k_0(harness):
    for token in range(5):
        serve(harness.engine, [(token,) * 10], 12, k=0)
    assert harness.engine.stats().probes.matched >= 5


@pytest.mark.parametrize("k", [0, 5])
def test_no_step_gives_it_more_than_the_slo_leaves_and_probes_go_on(harness, k):
    draft_costs = set_draft_model_costs(harness, seconds_per_token=0.01)
    runner = harness.engine.runner
    launch = GraphRunner.launch
    step_seconds = []

    def charge_and_launch(graph_runner, batch):
        costs = runner.cost_model if graph_runner is runner.graph_runner else draft_costs
        step_seconds[-1] += costs.seconds(len(batch.input_ids), 0)
        launch(graph_runner, batch)

    start_request_under_slo(harness.engine, k)
    with mock.patch.object(GraphRunner, "launch", charge_and_launch), mock.patch.object(CostCorrection, "record"):
        while not harness.engine.is_idle:
            step_seconds.append(0.0)
            harness.engine.step()
    assert 1.2 < max(step_seconds) <= MAX_STEP_SECONDS + 1e-9
    assert harness.engine.stats().probes.matched > 10
    assert (harness.accepted > 50) == (k > 0)


def test_where_no_step_has_time_for_it_the_other_drafters_are_still_probed(tiny):
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny)), SUFFIX], k=0)
    set_draft_model_costs(harness, fixed_seconds=1.0)
    start_request_under_slo(harness.engine, k=0)
    while not harness.engine.is_idle:
        harness.engine.step()
    assert harness.engine.stats().probes.count > 10


def test_when_k_rises_it_catches_up_a_pass_at_a_time_and_drafts_for_all(harness):
    prompts = [(token,) * 300 for token in range(4)]
    caught_up = serve(harness.engine, prompts, 200, k=lambda step: 5 if step > 60 else 0)
    assert sum(caught_up[:60]) < 2 * 400 < sum(caught_up)
    assert max(caught_up) <= 4 * MAX_NUM_TOKENS
    assert harness.accepted > 4 * 80


def test_it_computes_nothing_before_the_first_token(harness):
    caught_up = serve(harness.engine, [(7,) * 400], 50, k=5)
    num_prefill_steps = cdiv(400, MAX_NUM_TOKENS)
    assert not any(caught_up[:num_prefill_steps])
    assert sum(caught_up) > 300
    assert harness.accepted > 20


def test_it_does_not_prefill_for_an_output_too_short_to_gain_from_it(harness):
    assert not any(serve(harness.engine, [(7,) * 400], 1, k=5))


def test_pages_that_it_has_filled_are_not_computed_again_until_they_are_reallocated(tiny):
    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny))], kv_cache_size=250_000)
    first, cached, other, evicted = (sum(serve(harness.engine, [(token,) * 330], 30, k=5)) for token in (7, 7, 8, 7))
    assert cached < 64
    assert min(first, other, evicted) > 250


def test_it_does_not_prefill_short_prompts_while_drafts_would_not_repay_that(harness):
    set_draft_model_costs(harness, seconds_per_token=0.1)
    caught_up = serve(harness.engine, [(token,) * 100 for token in range(4)], 12, k=5)
    assert 100 <= sum(caught_up) < 4 * 90


@pytest.mark.parametrize(("other_acceptance_prob", "should_draft"), [(0.99, False), (0.5, True)])
def test_it_does_not_run_while_a_cheaper_drafter_is_sure_of_a_whole_branch(tiny, other_acceptance_prob, should_draft):
    class AlwaysZeros(Drafter):
        def propose(self, requests, budget):
            chains = [chain([0] * request.max_depth, other_acceptance_prob) for request in requests]
            return DraftProposal(chains, seconds=0.0)

    harness = Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(tiny)), AlwaysZeros()], weights="fp8")
    set_draft_model_costs(harness, fixed_seconds=0.1)
    harness.generate([[7] * 20], 60, 5)
    assert (harness.accepted > 10) == should_draft


@pytest.mark.parametrize(
    ("cut", "async_output"), [({"top_k": 1}, False), ({"top_k": 5, "top_p": 0.7}, True), ({"min_p": 0.6}, False)]
)
def test_drafts_follow_top_k_top_p_and_min_p_and_no_bit_changes(harness, cut, async_output):
    harness.engine.runner.token_buffer.async_output = async_output
    stats = harness.engine.stats()
    prompts = [[5, 6, 7], [8, 9]]
    sampling = [SamplingParams(temperature=2.0, seed=seed, **cut) for seed in range(2)]
    plain = harness.generate(prompts, 40, k=0, sampling=sampling)

    def first_token_acceptance():
        drafts, accepted = stats.drafts, stats.accepted_by_depth[0]
        assert_same_bits(harness.generate(prompts, 40, k=3, sampling=sampling), plain)
        return (stats.accepted_by_depth[0] - accepted) / (stats.drafts - drafts)

    assert first_token_acceptance() == 1
    with mock.patch.object(DraftTruncation, "sample_if_needed", return_value=False):
        assert first_token_acceptance() < 0.7
