"""The manager of window pages and recurrent states, against a fake runner that checks what every page holds."""

import random
from collections import Counter

import pytest

from hybrid_scheduling import BOTH, STATES, WINDOWS, assert_references_are_exact, make_hybrid_scheduler
from scheduling import all_free, run_step, run_until_idle
from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.engine.messages import AddRequest, CommitTokens
from specfleet_runtime.sampling.params import SamplingParams

GREEDY = SamplingParams()
MAX_LENGTH = 900
LAYOUTS = pytest.mark.parametrize("layout", [WINDOWS, STATES, BOTH], ids=["windows", "states", "both"])


def random_request(request_id, rng):
    """Prompts share prefixes of many lengths, with each other and with outputs, which are all ones."""
    prompt = (0,) * rng.choice([1, 64, 130, 400]) + (1,) * rng.choice([0, 0, 70, 200]) + (2,) * rng.randrange(100)
    sampling = SamplingParams(prompt_logprobs=0 if rng.random() < 0.1 else None)
    api_key_id = rng.choice([b"a", b"a", b"b"])
    return AddRequest(request_id, prompt, rng.randint(1, 200), sampling, tenant=str(api_key_id), api_key_id=api_key_id)


def serve_random_traffic(layout, seed):
    rng = random.Random(seed)
    num_pages = layout.num_pages_for(MAX_LENGTH) + rng.choice([0, 5, 20, 80])
    scheduler, runner, stats = make_hybrid_scheduler(
        layout, num_pages, rng.choice([0, 40]), rng.choice([0, 3, 15]), seed, max_drafter_lag=rng.choice([0, 10, 150])
    )
    arrivals = [random_request(request_id, rng) for request_id in range(14)]
    num_missing = Counter({request.request_id: request.max_tokens for request in arrivals})
    in_flight = []
    while arrivals or not scheduler.is_idle:
        if arrivals and rng.random() < 0.1:
            scheduler.add(arrivals.pop())
        while len(in_flight) < rng.randint(1, 2) and (scheduler_output := scheduler.schedule()):
            in_flight.append(scheduler_output)
        assert in_flight or scheduler.is_idle
        if rng.random() < 0.003:
            request_id = rng.randrange(14 - len(arrivals) + 1) + len(arrivals)
            scheduler.abort(request_id)
            num_missing.pop(request_id, None)
        for output in scheduler.apply(runner.run(in_flight.pop(0))) if in_flight else ():
            num_missing[output.request_id] -= len(output.tokens)
        assert_references_are_exact(scheduler)

    assert not any(num_missing.values())
    assert all_free(scheduler.kv_cache.pool) and all_free(scheduler.kv_cache.host_pool)
    return stats


@LAYOUTS
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.slow)], ids=["few", "many"])
def test_no_page_is_lost_or_mixed_up_through_sharing_pausing_preemption_and_swap(layout, seeds):
    runs = [serve_random_traffic(layout, seed) for seed in seeds]
    assert sum(stats.preemptions for stats in runs) > sum(stats.swaps for stats in runs) > 0
    assert sum(stats.prefix_hits for stats in runs) > 1000


def test_a_long_prompt_holds_only_a_windows_worth_of_window_pages():
    length = 50 * PAGE_SIZE
    scheduler, runner, stats = make_hybrid_scheduler(WINDOWS, WINDOWS.num_pages_for(length + 200))
    pool = scheduler.kv_cache.pool
    assert pool.num_pages < 75  # With every token kept, it would take 162.

    scheduler.add(AddRequest(0, (0,) * length, 200, GREEDY))
    num_outputs = 0
    while num_outputs < 190:
        num_outputs += len(run_step(scheduler, runner))
    assert pool.num_pages - pool.num_free <= WINDOWS.num_pages_to_decode(length + 190) + 2
    assert stats.preemptions == 0


def num_cached_pages(scheduler, runner, *prompts):
    """Serves the prompts one after another."""
    requests = [AddRequest(0, prompt, 1, GREEDY) for prompt in prompts]
    return [run_until_idle(scheduler, runner, request)[0].num_cached_tokens / PAGE_SIZE for request in requests]


def test_a_prefix_is_reused_only_where_its_window_is_still_cached():
    first = (0,) * (30 * PAGE_SIZE + 1)
    early_branch = (0,) * 5 * PAGE_SIZE + (2,)
    scheduler, runner, _ = make_hybrid_scheduler(WINDOWS, 200)
    assert num_cached_pages(scheduler, runner, first, first, early_branch) == [0, 30, 5]

    # Here the prompt's own later pages evict its first windows. The branch then puts them back.
    scheduler, runner, _ = make_hybrid_scheduler(WINDOWS, 60)
    assert num_cached_pages(scheduler, runner, first, first, early_branch, early_branch) == [0, 30, 0, 5]


def test_a_snapshot_is_taken_at_the_end_of_a_prompt_and_where_two_prompts_branch():
    scheduler, runner, _ = make_hybrid_scheduler(STATES, 200)
    prompts = [(0,) * 300 + (token,) * 200 for token in (2, 2, 3, 4)]
    assert num_cached_pages(scheduler, runner, *prompts) == [0, 7, 0, 4]


@pytest.mark.parametrize("k", [0, 5])
def test_the_next_turn_starts_from_the_outputs_last_snapshot_and_earlier_ones_are_dropped(k):
    scheduler, runner, _ = make_hybrid_scheduler(STATES, 200, k=k)
    run_until_idle(scheduler, runner, AddRequest(0, (0,) * 100, 300, GREEDY))
    assert scheduler.kv_cache.prefix_cache.num_evictable == 6 + 2 * STATES.num_state_pages
    assert num_cached_pages(scheduler, runner, (0,) * 100 + (1,) * 300 + (2,) * 30) == [6]


@LAYOUTS
def test_completions_that_arrive_together_prefill_their_prompt_once(layout):
    scheduler, runner, _ = make_hybrid_scheduler(layout, 200)
    run_until_idle(scheduler, runner, *(AddRequest(index, (0,) * 645, 3, GREEDY) for index in range(4)))
    assert runner.num_prefilled == 640 + 4 * 5


def test_prompts_that_arrive_together_and_branch_prefill_their_common_start_twice():
    scheduler, runner, _ = make_hybrid_scheduler(STATES, 200)
    requests = [AddRequest(index, (0,) * 640 + (2 + index,) * 100, 3, GREEDY) for index in range(5)]
    run_until_idle(scheduler, runner, *requests)
    assert runner.num_prefilled == 2 * 640 + 5 * 100


@LAYOUTS
def test_a_swapped_request_computes_only_its_last_token_again(layout):
    scheduler, runner, stats = make_hybrid_scheduler(layout, layout.num_pages_for(360), num_host_pages=60)
    run_until_idle(scheduler, runner, *(AddRequest(index, (index,) * 60, 300, GREEDY) for index in range(3)))
    assert stats.swaps == stats.preemptions > 0
    assert runner.num_prefilled == 3 * 60 + stats.swaps


def test_a_draft_pools_rewinds_find_their_window():
    scheduler, runner, _ = make_hybrid_scheduler(WINDOWS, WINDOWS.num_pages_for(1500))
    scheduler.add(AddRequest(0, (0,) * 100, 1400, GREEDY, lookahead=31))
    for _ in range(60):
        run_until_idle(scheduler, runner)
        scheduler.commit_tokens(CommitTokens(0, (1,) * runner.rng.randrange(31) + (2,), 31))
        assert_references_are_exact(scheduler)
    assert scheduler._requests[0].attached.window_start > 10
