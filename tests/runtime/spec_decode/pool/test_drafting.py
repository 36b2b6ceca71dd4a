"""A real pool drafts for a target that waits for it, so what is accepted does not depend on timing."""

import signal

from engine_harness import assert_same_bits
from pooling import PoolProcess, pooled_target
from serving import until
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.pool.client.probe_sampler import BURST_STEPS, REST_STEPS_PER_WORK_STEP

PROMPTS = [list(range(60)), [7, 8, 9], list(range(100, 230))]
HOT = SamplingParams(temperature=1.5, top_p=0.9, top_k=20, min_p=0.2, seed=-5, choice_index=2)
PENALISED = SamplingParams(temperature=0.7, seed=3, repetition_penalty=3)  # which the pool knows nothing of
RECEIVED = "specfleet_pool_tokens_received_total"
DRAFTED = "specfleet_pool_tokens_guessed_total"


def test_the_pool_draws_the_requests_own_noise_and_is_sent_each_token_once(kernels, model, pool, plain):
    before = pool.metric(RECEIVED)
    with pooled_target(kernels, model, pool.grpc) as pooled:
        outputs = pooled.connected().generate(PROMPTS, 80, 3, HOT)
    assert_same_bits(outputs, plain.generate(PROMPTS, 80, 0, HOT))
    assert pooled.stats.asked == pooled.stats.in_time == pooled.stats.right > 0
    assert pooled.accepted > 3 * 80 * 0.6
    assert 0 < pool.metric(RECEIVED) - before <= sum(map(len, PROMPTS)) + 3 * 80


def test_wrong_draft_tokens_change_no_bit_and_the_pool_recovers_from_each(kernels, model, pool, plain):
    with pooled_target(kernels, model, pool.grpc) as pooled:
        outputs = pooled.connected().generate(PROMPTS, 150, lambda step: step % 6, PENALISED)
    assert_same_bits(outputs, plain.generate(PROMPTS, 150, 0, PENALISED))
    assert 20 < pooled.stats.right < pooled.stats.in_time


def test_drafting_stops_quietly_past_the_pools_context(kernels, model, pool, plain):
    prompts = [[5] * 380, [6] * 420]
    with pooled_target(kernels, model, pool.grpc) as pooled:
        assert_same_bits(pooled.connected().generate(prompts, 60, 3, HOT), plain.generate(prompts, 60, 0, HOT))
        assert 0 < pooled.accepted < 20
        assert pooled.stats.connected == 1


def test_at_k_0_the_pool_mostly_rests_and_probes_show_what_it_is_worth(kernels, model, pool):
    before = pool.metric(DRAFTED)
    steps = BURST_STEPS * (1 + REST_STEPS_PER_WORK_STEP) + BURST_STEPS
    with pooled_target(kernels, model, pool.grpc) as pooled:
        pooled.connected().generate(PROMPTS, steps, 0, HOT)
    probes = pooled.engine.stats().probes
    assert probes.matched >= probes.count - len(PROMPTS) > 0  # an output's last token is never drafted
    assert probes.cost[3] < probes.tokens[3] / 2
    assert pool.metric(DRAFTED) - before < 3 * BURST_STEPS  # of nine times as many tokens


def test_at_k_0_short_outputs_do_not_drag_acceptance_down(kernels, model, pool):
    with pooled_target(kernels, model, pool.grpc) as pooled:
        for seed in range(30):
            pooled.connected().generate([[seed]], 16, 0, HOT)
    probes = pooled.engine.stats().probes
    assert probes.matched > 0.7 * probes.count


def test_with_no_pool_probes_go_on_for_the_local_drafters(kernels, model):
    with pooled_target(kernels, model) as alone:
        alone.generate(PROMPTS, 20, 0)
    assert alone.engine.stats().probes.count > 0 == alone.stats.connected


def test_a_pipeline_of_two_stages_drafts_and_rewinds_and_stops_cleanly(kernels, model, plain):
    samplings = [HOT, PENALISED, PENALISED]
    with (
        PoolProcess(model, "--pipeline-parallel", 2) as pool,
        pooled_target(kernels, model, pool.ready().grpc) as pooled,
    ):
        outputs = pooled.connected().generate(PROMPTS, 80, 3, samplings)
        pool.process.terminate()
        assert pool.process.wait(120) == 0
        assert "Traceback" not in pool.log
    assert_same_bits(outputs, plain.generate(PROMPTS, 80, 0, samplings))
    assert pooled.accepted > 60
    assert pooled.stats.right < pooled.stats.in_time


def test_requests_spread_over_the_pods_and_move_when_one_is_stopped_killed_or_comes_back(kernels, model, pool, plain):
    with PoolProcess(model) as first, pooled_target(kernels, model) as pooled:

        def scenario():
            """Each `yield` is a step of the same three outputs."""
            yield from range(5)
            assert pooled.accepted == 0
            pooled.addresses.append(first.ready().grpc)
            yield from expect_drafts(pods=1)
            first.signal(signal.SIGSTOP)
            pooled.waits_for_pool = False
            yield from range(10)
            pooled.connected(0).waits_for_pool = True
            first.signal(signal.SIGCONT)
            pooled.addresses.append(pool.grpc)
            yield from expect_drafts(pods=2)
            until(lambda: {pod.metric("vllm:num_requests_running") for pod in (first, pool)} == {1, 2})
            first.signal(signal.SIGKILL)
            yield from range(3)
            yield from expect_drafts(pods=1)
            until(lambda: pool.metric("vllm:num_requests_running") == 3)
            reached_end.append(True)

        def expect_drafts(pods):
            before = pooled.connected(pods).accepted
            yield from range(6)
            assert pooled.accepted - before >= 3 * 3

        reached_end = []
        steps = scenario()
        pooled.before_step = lambda: next(steps, None)
        assert_same_bits(pooled.generate(PROMPTS, 200, 3, HOT), plain.generate(PROMPTS, 200, 0, HOT))
        assert reached_end
