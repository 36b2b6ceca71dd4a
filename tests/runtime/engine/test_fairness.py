"""One client cannot keep the engine from another. Time is counted in steps of a fake runner."""

import itertools
import random
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduling import COSTS, LIMITS, all_free, make_scheduler
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_runtime.engine.fairness.preemption import MAX_BLOCKED_STEPS
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.sampling.params import SamplingParams

MAX_STEPS_TO_FIRST_TOKEN = 12  # for a short request


class Traffic:
    """Sends whole requests, as the server does, and counts each one's tokens. A request goes by its first id."""

    def __init__(self, num_pages, max_in_flight=2, **options):
        self.scheduler, self.runner, self.stats = make_scheduler(num_pages, **options)
        self.tokens = Counter()
        self.expected_tokens = {}
        self.shed = set()
        self._max_in_flight = max_in_flight
        self._parents = {}
        self._ids = itertools.count()
        self._in_flight = []

    def send(self, key=b"", prompt=5, max_tokens=1, n=1, prompts=1, prompt_logprobs=False, salt="", priority=0):
        ids = [next(self._ids) for _ in range(prompts * n)]
        sampling = SamplingParams(prompt_logprobs=0 if prompt_logprobs else None)
        for index, request_id in enumerate(ids):
            # The n completions of a prompt share its text. No other prompt has it, and the runner generates only 1.
            token = ids[index // n * n] + 2
            is_first = index == 0
            command = AddRequest(
                request_id,
                (token,) * prompt,
                max_tokens,
                sampling,
                tenant=key.hex() + salt,
                api_key_id=key,
                parent_id=None if is_first else ids[0],
                is_sheddable=is_first,
                priority=priority,
            )
            self.scheduler.add(command)
            self._parents[request_id] = ids[0]
        self.expected_tokens[ids[0]] = max_tokens * len(ids)
        return ids[0]

    def cancel(self, request):
        for request_id, parent in self._parents.items():
            if parent == request:
                self.scheduler.abort(request_id)
        del self.expected_tokens[request]

    def step(self, count=1):
        for _ in range(count):
            while len(self._in_flight) < self._max_in_flight:
                scheduler_output = self.scheduler.schedule()
                if scheduler_output is None:
                    break
                self._in_flight.append(scheduler_output)
            assert self._in_flight or self.scheduler.is_idle
            self.shed |= {output.request_id for output in self.scheduler.shed()}
            if self._in_flight:
                for output in self.scheduler.apply(self.runner.run(self._in_flight.pop(0))):
                    self.tokens[self._parents[output.request_id]] += len(output.tokens)

    def done(self, request):
        return self.tokens[request] == self.expected_tokens[request]

    def within(self, steps, condition):
        for _ in range(steps):
            self.step()
            if condition():
                return True
        return False

    def finishes(self, request, steps):
        return self.within(steps, lambda: self.done(request))

    def tokens_during(self, steps):
        before = self.tokens.copy()
        self.step(steps)
        return self.tokens - before


NEIGHBOURS = {
    "many completions": (1, {"n": 128, "max_tokens": 900}),
    "many such requests": (8, {"n": 32, "max_tokens": 900}),
    "many streams": (200, {"max_tokens": 900}),
    "many streams of a low priority": (200, {"max_tokens": 900, "priority": 1}),
    "a list of long prompts": (1, {"prompts": 60, "prompt": 700}),
    "many long prompts": (60, {"prompt": 700}),
    "many middling prompts": (400, {"prompt": 50}),
    "long contexts": (1, {"n": 20, "prompt": 600, "max_tokens": 300}),
    "a list of prompts with logprobs": (1, {"prompts": 60, "prompt": 700, "prompt_logprobs": True}),
    "many prompts with logprobs": (60, {"prompt": 700, "prompt_logprobs": True}),
}


@pytest.mark.parametrize("pages", [24, 400], ids=["small cache", "large cache"])
@pytest.mark.parametrize("key", [b"heavy", b"light"], ids=["same key", "another key"])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_short_request_is_served_promptly_beside_any_neighbour(neighbour, key, pages):
    traffic = Traffic(pages)
    count, request = NEIGHBOURS[neighbour]
    for _ in range(count):
        traffic.send(b"heavy", **request)
    for pause in (10, 1, 7, 30, 100, 200):
        traffic.step(pause)
        light = traffic.send(key, max_tokens=3)
        assert traffic.finishes(light, MAX_STEPS_TO_FIRST_TOKEN)


def test_a_short_request_gets_in_when_one_completion_holds_every_page():
    traffic = Traffic(10)
    long = traffic.send(prompt=9 * PAGE_SIZE, max_tokens=PAGE_SIZE - MAX_SPAN_ROWS)
    assert traffic.within(100, lambda: traffic.tokens[long])
    assert traffic.scheduler.kv_cache.pool.num_free == 0
    assert traffic.finishes(traffic.send(), MAX_STEPS_TO_FIRST_TOKEN)
    assert traffic.finishes(long, 100)


def test_a_chat_with_no_token_limit_takes_its_few_pages_from_its_own_keys_long_completions():
    traffic = Traffic(29)
    for _ in range(2):
        traffic.send(prompt=13 * PAGE_SIZE, max_tokens=900)
    assert traffic.within(200, lambda: len(traffic.tokens) == 2)
    assert traffic.scheduler.kv_cache.pool.num_free < 2
    chat = traffic.send(prompt=PAGE_SIZE, max_tokens=900)
    assert traffic.within(2 * MAX_STEPS_TO_FIRST_TOKEN, lambda: traffic.tokens[chat])


def test_under_steady_overload_a_long_completion_ends_about_as_soon_as_it_would_in_a_plain_queue():
    traffic = Traffic(400)
    rng = random.Random(0)
    sent_at = {}
    longest = 0
    for step in range(5000):
        sent_at = {request: at for request, at in sent_at.items() if not traffic.done(request)}
        while len(sent_at) < 20:
            sent_at[traffic.send(max_tokens=rng.randint(20, 400))] = step
        longest = max(longest, step - min(sent_at.values()))
        traffic.step()
    in_a_plain_queue = (20 / LIMITS.max_num_seqs - 1) * 210 + 400
    assert longest < 1.6 * in_a_plain_queue


def test_a_brief_completion_that_is_paused_in_a_flood_does_not_wait_for_the_whole_flood_to_have_long_time_slices():
    traffic = Traffic(400, k=3)
    for _ in range(100):
        traffic.send(max_tokens=900)
    traffic.step(10)
    assert traffic.finishes(traffic.send(max_tokens=20), 300)


def test_completions_that_get_no_tokens_cannot_keep_their_places_in_the_batch():
    traffic = Traffic(400)
    stalled = [traffic.send(max_tokens=900) for _ in range(LIMITS.max_num_seqs)]
    traffic.runner.stalled.update(stalled)
    traffic.step(20)
    assert traffic.finishes(traffic.send(max_tokens=3), MAX_STEPS_TO_FIRST_TOKEN)


def test_keys_get_equal_shares_however_many_requests_and_salts_they_send():
    traffic = Traffic(400)
    many = [traffic.send(b"a", max_tokens=900, n=3, salt=str(salt)) for salt in range(20)]
    traffic.step(20)
    one = traffic.send(b"b", max_tokens=900, n=20)
    generated = traffic.tokens_during(200)
    assert generated[one] >= 0.95 * 200 * (LIMITS.max_num_seqs // 2) <= sum(generated[request] for request in many)


def test_the_requests_of_one_key_get_equal_shares_whatever_their_n():
    traffic = Traffic(400)
    large = traffic.send(max_tokens=900, n=128)
    traffic.step(20)
    small = traffic.send(max_tokens=900, n=2)
    generated = traffic.tokens_during(200)
    assert generated[small] >= 0.95 * 400 and generated[large] >= 0.95 * 600


def test_keys_share_the_prefill_tokens_equally():
    traffic = Traffic(400)
    for _ in range(30):
        traffic.send(b"a", prompt=300)
    traffic.step(20)
    before = traffic.runner.num_prefilled
    assert traffic.finishes(traffic.send(b"b", prompt=2000), 200)
    assert 3800 < traffic.runner.num_prefilled - before < 4200


@pytest.mark.parametrize("key", [b"heavy", b"light"], ids=["same key", "another key"])
def test_a_long_prompt_takes_its_share_of_a_cache_that_another_request_has_filled(key):
    traffic = Traffic(40)
    traffic.send(b"heavy", prompts=50, prompt=500, max_tokens=500)
    traffic.step(150)
    assert traffic.finishes(traffic.send(key, prompt=600), 150)


def test_beside_long_contexts_a_short_prompt_is_prefilled_in_one_step_and_a_long_one_is_not_hurried():
    traffic = Traffic(400, max_in_flight=1, cost_model=replace(COSTS, seconds_per_context_token=0.1))
    streams = traffic.send(prompt=2000, max_tokens=900, n=3)
    assert traffic.within(100, lambda: traffic.tokens[streams] > 30)
    assert traffic.finishes(traffic.send(prompt=3 * LIMITS.max_mixed_prefill_tokens), 1)
    traffic.send(prompt=1000)
    assert [prefill.end for prefill in traffic.scheduler.schedule().prefills] == [LIMITS.max_mixed_prefill_tokens]


def test_a_pause_computes_nothing_again_but_the_last_token():
    traffic = Traffic(400)
    requests = [traffic.send(prompt=50, max_tokens=200) for _ in range(20)]
    assert traffic.within(150, lambda: all(traffic.tokens[request] for request in requests))
    assert traffic.within(900, lambda: all(map(traffic.done, requests)))
    assert traffic.runner.num_prefilled <= 20 * (50 + 4) and not traffic.stats.preemptions


@pytest.mark.parametrize("key", [b"long", b"short"], ids=["same key", "another key"])
def test_short_requests_pass_one_that_waits_for_pages_and_do_not_starve_it(key):
    traffic = Traffic(20)
    first = traffic.send(b"long", prompt=12 * PAGE_SIZE, max_tokens=150)
    traffic.step(30)
    blocked = traffic.send(b"long", prompt=19 * PAGE_SIZE)
    assert traffic.finishes(traffic.send(key, max_tokens=3), MAX_STEPS_TO_FIRST_TOKEN)
    assert not (traffic.done(first) or traffic.tokens[blocked])
    for _ in range(15 + MAX_BLOCKED_STEPS // 10 + 20):  # they overlap, so the cache never empties by itself
        traffic.send(key, max_tokens=25)
        traffic.step(10)
    assert traffic.done(blocked)


def test_two_completions_that_do_not_fit_together_do_not_thrash():
    traffic = Traffic(20)
    requests = [traffic.send(key, prompt=8 * PAGE_SIZE, max_tokens=10 * PAGE_SIZE) for key in (b"a", b"b")]
    assert traffic.within(2000, lambda: all(map(traffic.done, requests)))
    assert traffic.stats.preemptions == 1


@pytest.mark.parametrize("key", [b"heavy", b"light"], ids=["same key", "another key"])
def test_shedding_spares_a_short_request_and_refuses_the_heavy_clients_next(key):
    traffic = Traffic(400)
    traffic.scheduler.config = RuntimeConfig(0, 0.25, 16.5 / 0.85, 1000.0)  # a step has room for three decodes
    traffic.send(b"heavy", prompts=50, prompt=1000, max_tokens=50)
    traffic.step(10)
    heavy = traffic.send(b"heavy", prompt=1000)
    assert traffic.finishes(traffic.send(key, prompt=20), MAX_STEPS_TO_FIRST_TOKEN)
    assert traffic.shed == {heavy}


def test_under_an_slo_an_completion_is_not_paused_for_an_equal_until_it_is_long():
    traffic = Traffic(400)
    traffic.scheduler.config = RuntimeConfig(0, 0.25, time_per_token=100)
    for _ in range(LIMITS.max_num_seqs):
        traffic.send(max_tokens=900)
    traffic.step(10)
    late = traffic.send()
    assert not traffic.finishes(late, 200)
    assert traffic.finishes(late, 100)


def steps_until_done(traffic, request):
    return next(step for step in range(1, 5000) if traffic.finishes(request, 1))


@pytest.mark.parametrize(("backlog", "own"), [(0, -1), (3, 0)])
def test_a_request_with_a_lower_priority_number_overtakes_its_own_keys_backlog(backlog, own):
    def wait(priority):
        traffic = Traffic(400)
        for _ in range(50):
            traffic.send(prompt=300, max_tokens=20, priority=backlog)
        traffic.step(5)
        return steps_until_done(traffic, traffic.send(prompt=300, max_tokens=20, priority=priority))

    assert 4 * wait(own) < wait(backlog)


def test_priorities_change_nothing_for_another_key():
    def tokens_of_others(priority):
        traffic = Traffic(400)
        for _ in range(100):
            traffic.send(b"pushy", prompt=300, max_tokens=20, priority=priority)
        others = [traffic.send(b"other", prompt=300, max_tokens=20) for _ in range(30)]
        traffic.step(600)
        return [traffic.tokens[request] for request in others]

    plain = tokens_of_others(0)
    assert 0 < sum(plain) < 30 * 20
    assert tokens_of_others(-(2**63)) == plain


@pytest.mark.parametrize("prompt", [5, 300])
def test_an_endless_stream_of_urgent_requests_starves_nobody(prompt):
    traffic = Traffic(400)
    urgent = [traffic.send(prompt=prompt, max_tokens=20, priority=-1) for _ in range(30)]
    patient = traffic.send(prompt=300, max_tokens=100)
    for _ in range(3000):
        urgent = [traffic.send(prompt=prompt, max_tokens=20, priority=-1) if traffic.done(r) else r for r in urgent]
        if traffic.finishes(patient, 1):
            break
    assert traffic.done(patient)


REQUESTS = st.fixed_dictionaries(
    {
        "key": st.sampled_from([b"a", b"a", b"b", b"c"]),
        "prompt": st.sampled_from([1, 30, 64, 130, 400]),
        "max_tokens": st.sampled_from([1, 20, 90, 200]),
        "n": st.sampled_from([1, 1, 4]),
        "prompts": st.sampled_from([1, 1, 3]),
        "prompt_logprobs": st.sampled_from([False, False, False, True]),
        "priority": st.sampled_from([0, 0, -1, 5]),
    }
)
ENGINES = st.fixed_dictionaries(
    {
        "num_pages": st.sampled_from([10, 14, 25, 200]),
        "num_host_pages": st.sampled_from([0, 4, 30]),
        "max_in_flight": st.integers(1, 3),
        "num_stages": st.integers(1, 2),
        "k": st.sampled_from([3, 15]),
        "seed": st.integers(0, 1000),
    }
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(REQUESTS, min_size=3, max_size=14), ENGINES)
def test_every_request_ends_and_no_page_is_lost_or_mixed_up(requests, engine):
    traffic = Traffic(**engine)
    rng = random.Random(engine["seed"])
    for request in requests:
        traffic.send(**request)
        traffic.step(rng.choice([0, 1, 5, 30]))
        if rng.random() < 0.15:
            traffic.cancel(rng.choice(list(traffic.expected_tokens)))
    assert traffic.within(20_000, lambda: traffic.scheduler.is_idle)
    assert all(map(traffic.done, traffic.expected_tokens))
    assert (
        not traffic.runner.prefix_hashes
        and all_free(traffic.scheduler.kv_cache.pool)
        and all_free(traffic.scheduler.kv_cache.host_pool)
    )
    assert traffic.runner.num_prefilled < 2 * sum(
        r["n"] * r["prompts"] * (r["prompt"] + r["max_tokens"]) for r in requests
    )


@settings(derandomize=True, max_examples=40, deadline=None)
@given(REQUESTS, st.lists(REQUESTS, min_size=1, max_size=3), ENGINES)
def test_no_request_starves_under_traffic_that_never_ends(request, others, engine):
    traffic = Traffic(**engine)
    clients = {traffic.send(**other): other for other in others * 2}
    traffic.step(20)
    watched = traffic.send(**request | {"n": 1, "prompts": 1})
    for _ in range(10_000):
        traffic.step()
        if traffic.done(watched):
            return
        for finished in list(filter(traffic.done, clients)):
            other = clients.pop(finished)
            clients[traffic.send(**other)] = other
    pytest.fail("it starved")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(REQUESTS, min_size=1, max_size=20), st.integers(1, 150), st.integers(25, 100))
def test_whatever_one_key_sends_another_waits_a_few_steps(requests, delay, pages):
    traffic = Traffic(pages)
    for request in requests:
        traffic.send(**request | {"key": b"heavy"})
    traffic.step(delay)
    assert traffic.finishes(traffic.send(b"light", max_tokens=3), MAX_STEPS_TO_FIRST_TOKEN)


@contextmanager
def counting_calls():
    calls = Counter()
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("pages", [30, 400], ids=["short of pages", "short of places"])
def test_a_step_does_no_more_work_for_a_longer_queue(pages):
    def work(waiting):
        traffic = Traffic(pages)
        traffic.scheduler.config = RuntimeConfig(0, 0.25, time_to_first_token=1e9)
        for _ in range(waiting):
            traffic.send(prompt=300, max_tokens=300)
        with counting_calls() as calls:
            traffic.step(100)
        return calls.total()

    assert work(3000) < 1.05 * work(100)
