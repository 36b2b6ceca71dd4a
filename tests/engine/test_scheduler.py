"""The scheduler against a stand-in for the runner that checks each plan and invents tokens."""

import pickle
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import PAGE, SPAN
from specfleet_runtime.engine.messages import Speculate, Submit
from specfleet_runtime.engine.pages import Pages
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.models.decoder import Limits
from specfleet_runtime.sampling import Sampling

LIMITS = Limits(rows=40, sequences=5, picks=20, shared_prefill=11)


class Follower:
    def __init__(self, rng):
        self.rng, self.lengths, self.limits, self.read = rng, {}, {}, {}

    def run(self, plan):
        assert pickle.loads(pickle.dumps(plan)) == plan
        rows = len(plan.decodes) + sum(prefill.end - prefill.start for prefill in plan.prefills)
        assert plan.node_budget >= 0 and rows + plan.node_budget <= LIMITS.rows
        pages = [page for work in plan.works for page in work.pages]
        assert len(set(pages)) == len(pages)
        for id in plan.released:
            del self.lengths[id]
        for new in plan.admitted:
            self.lengths[new.id], self.limits[new.id], self.read[new.id] = len(new.tokens), new.limit, 0
        gains = {}
        for decode in plan.decodes:
            assert len(decode.pages) * PAGE >= self.lengths[decode.id] + SPAN
            gains[decode.id] = min(self.rng.randint(1, plan.k + 1), self.limits[decode.id] - self.lengths[decode.id])
        for prefill in plan.prefills:
            assert prefill.start == self.read[prefill.id] < prefill.end <= len(prefill.pages) * PAGE
            self.read[prefill.id] = prefill.end
            gains[prefill.id] = int(prefill.end == self.lengths[prefill.id])
        for id, count in gains.items():
            self.lengths[id] += count
        ended = {id for id in gains if self.lengths[id] == self.limits[id]}
        return {id: ((1,) * count, "length" if id in ended else None) for id, count in gains.items() if count}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), max_size=12), st.integers(5, 14), st.integers())
def test_every_request_ends_and_no_page_is_lost_through_cancellation_and_preemption(sizes, page_count, seed):
    rng, pages = random.Random(seed), Pages(page_count)
    scheduler, follower = Scheduler(pages, LIMITS, Speculate(15, 0.25), EngineStats()), Follower(rng)
    arrivals, produced, cancelled = list(enumerate(sizes)), [0] * len(sizes), set()
    in_flight = []
    for _ in range(5000):
        if arrivals and rng.random() < 0.3:
            id, (prompt, max_tokens) = arrivals.pop()
            scheduler.add(Submit(id, (0,) * prompt, max_tokens, Sampling()))
        while len(in_flight) < rng.randint(1, 3) and (plan := scheduler.schedule()):
            in_flight.append(plan)
        if sizes and rng.random() < 0.01:
            cancelled.add(id := rng.randrange(len(sizes)))
            scheduler.cancel(id)
        spare = pages.take(pages.free)
        assert {page for plan in in_flight for work in plan.works for page in work.pages}.isdisjoint(spare)
        pages.give_back(spare)
        for output in scheduler.apply(follower.run(in_flight.pop(0))) if in_flight else ():
            produced[output.id] += len(output.tokens)
        if scheduler.idle and not arrivals:
            break
    assert scheduler.idle and not follower.lengths
    assert sorted(pages.take(pages.free)) == list(range(page_count))
    assert all(produced[id] == wanted for id, (_, wanted) in enumerate(sizes) if id not in cancelled)


def test_a_short_prompt_gets_its_first_token_while_a_long_one_is_still_being_read():
    scheduler = Scheduler(Pages(100), LIMITS, Speculate(0, 0.25), EngineStats())
    follower = Follower(random.Random(0))
    scheduler.add(Submit(0, (0,) * 2000, 1, Sampling()))
    scheduler.add(Submit(1, (0,) * 20, 1, Sampling()))
    outputs = [scheduler.apply(follower.run(scheduler.schedule())) for _ in range(2)]
    assert [output.id for step in outputs for output in step] == [1]
