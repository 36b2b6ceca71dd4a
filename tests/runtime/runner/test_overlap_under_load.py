"""Seeded traffic that comes and goes, on a device that runs its work as late as it may."""

import json
import random
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

import random_heads
from deferred_device import DeferredDevice
from engine_harness import Harness
from family_harness import all_cases
from random_dflash import RandomDflash
from random_mtp import RandomMtp
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.messages import AbortRequest, AddRequest, RuntimeConfig
from specfleet_runtime.runner import result_unpacker
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode import prober
from specfleet_runtime.spec_decode.scoring import Draft

LIMITS = BatchLimits(max_num_tokens=64, max_num_seqs=6, max_num_logits=48, max_mixed_prefill_tokens=32)
SMALL_CACHE = {"max_context": 256, "kv_cache_size": 180_000}
NUM_REQUESTS = 14
ABORTED_ID = 4
PROBE_SPACING_TOKENS = 100  # The real spacing follows from measured times.

# At this temperature the shared noise decides most tokens, so even random heads are often right.
HOT = SamplingParams(temperature=5.0)
SAMPLINGS = [
    HOT,
    replace(HOT, frequency_penalty=3.0, repetition_penalty=1.3, logit_bias=((7, 4.0),)),
    replace(HOT, min_tokens=12),
    SamplingParams(logprobs=3, prompt_logprobs=1, logprob_token_ids=(9, 4), allowed_token_ids=tuple(range(4, 256))),
    replace(HOT, top_k=200, presence_penalty=2.0, min_tokens=7),
]


def traffic():
    """Commands by step. A request with `min_tokens` has so many stop tokens that it ends as soon as it may."""
    rng = random.Random(0)
    script = defaultdict(list)
    for request_id in range(NUM_REQUESTS):
        sampling = replace(SAMPLINGS[request_id % len(SAMPLINGS)], seed=request_id)
        stop_tokens = frozenset(rng.sample(range(256), 60 if sampling.min_tokens else 1))
        prompt = tuple(rng.choices(range(256), k=rng.choice((20, 30, 40, 100))))
        request = AddRequest(request_id, prompt, rng.randint(30, 90), sampling, stop_tokens, tenant=str(request_id))
        script[request_id * 3].append(request)
    script[ABORTED_ID * 3 + 5].append(AbortRequest(ABORTED_ID))
    return script


@dataclass
class Run:
    outputs: dict = field(default_factory=lambda: defaultdict(list))  # by request: its tokens and log-probabilities
    logits: dict = field(default_factory=dict)  # by request and position
    drafts: dict = field(default_factory=dict)  # by request and position, the first level's tokens and those below it
    num_steps: int = 0
    num_overlapped: int = 0
    num_shifted_drafts: int = 0

    @property
    def overlapped_share(self):
        return self.num_overlapped / self.num_steps


def serve(harness, k, overlap):
    """`k` may be a function of the step's number."""
    engine = harness.engine
    runner = engine.runner
    runner.overlap.enabled = overlap

    run = Run()
    logits_by_step = {}
    commit = runner._commit
    extend_sequence = result_unpacker._extend_sequence
    end_step = Draft.end_step

    def copy_logits_and_commit(step):
        logits_by_step[step] = runner.graph_runner.logits[: step.batch.num_logits].clone()
        run.num_steps += 1
        run.num_overlapped += step.is_overlapped
        commit(step)

    def record_logits(sequence, rows, step, entries):
        start = len(sequence.tokens)
        output = extend_sequence(sequence, rows, step, entries)
        for position, row in enumerate(rows[: len(output.tokens)], start):
            run.logits[int(sequence.tenant), position] = logits_by_step[step][row]
        return output

    def record_draft(draft, entries):
        run.num_shifted_drafts += bool(draft.request.shift.limit)
        end_step(draft, entries)
        tokens = [draft.resolve(node.token) for _, nodes in draft.proposals for node in nodes]
        if tokens and draft.request.prefix_len < len(draft.request.sequence.tokens):
            run.drafts[draft.request.sequence.tenant, draft.request.prefix_len] = tokens

    script = traffic()
    with (
        mock.patch.object(runner, "_commit", copy_logits_and_commit),
        mock.patch.object(result_unpacker, "_extend_sequence", record_logits),
        mock.patch.object(Draft, "end_step", record_draft),
        mock.patch.object(prober, "MIN_MEAN_SPACING", PROBE_SPACING_TOKENS),
    ):
        step = 0
        while step <= max(script) or not engine.is_idle:
            engine.handle(RuntimeConfig(k(step) if callable(k) else k, 0.0))
            for command in script.get(step, ()):
                engine.handle(command)
            for output in engine.step():
                run.outputs[output.request_id] += output.prompt_logprobs
                run.outputs[output.request_id] += output.logprobs or output.tokens
            step += 1

    pool = engine.scheduler.kv_cache.pool
    assert pool.num_free == pool.num_pages
    return run


class PaddingDevice(DeferredDevice):
    def padded_size(self, count):
        return 1 << (count - 1).bit_length()


def serve_overlapped(tiny, drafters, k, **settings):
    device = PaddingDevice()
    with device.separate_memory():
        harness = Harness(device, tiny, drafters, LIMITS, async_output=True, **settings)
    with device.deferring(), mock.patch.object(device, "capture", side_effect=AssertionError("A step captured.")):
        run = serve(harness, k, overlap=True)
    assert device.num_waits == run.num_steps
    return run, harness


def assert_same_bits(run, expected):
    for request_id in set(range(NUM_REQUESTS)) - {ABORTED_ID}:
        assert run.outputs[request_id] == expected.outputs[request_id]
    for key, logits in expected.logits.items():
        if key[0] != ABORTED_ID:
            assert torch.equal(run.logits[key], logits)


@pytest.fixture(scope="module")
def plain(tiny):
    return serve(Harness(CpuKernels(1), tiny, (), LIMITS), k=0, overlap=False)


@pytest.fixture
def drafter(request, tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    if request.param == "medusa":
        random_heads.medusa(tmp_path, config)
    elif request.param == "eagle3":
        random_heads.eagle3(tmp_path, config, draft_vocab_size=240)
    elif request.param == "dflash":
        head = RandomDflash(config["hidden_size"], config["vocab_size"], target_layer_ids=(0, 1))
        head.write_as_authors(tmp_path, config["num_hidden_layers"])
    return DrafterSettings(request.param, str(tiny if request.param == "model" else tmp_path))


def test_every_plain_step_but_the_first_overlaps(tiny, plain):
    run, _ = serve_overlapped(tiny, (), k=0)
    assert_same_bits(run, plain)
    assert run.num_overlapped == run.num_steps - 1


@pytest.mark.parametrize("drafter", ["model", "medusa", "eagle3"], indirect=True)
def test_steps_that_draft_overlap_and_propose_what_steps_that_wait_do(tiny, plain, drafter):
    """With `force_k` a draft depends only on its prefix, and not on what the drafter has learnt."""
    waiting_harness = Harness(CpuKernels(1), tiny, [drafter], LIMITS, async_output=True, force_k=True)
    waiting = serve(waiting_harness, k=3, overlap=False)
    run, harness = serve_overlapped(tiny, [drafter], k=3, force_k=True)

    assert_same_bits(run, plain)
    assert run.overlapped_share > (0.95 if drafter.type == "model" else 0.8)  # A head's probe makes a step wait.
    assert run.num_shifted_drafts > 50
    assert harness.accepted > 0.85 * waiting_harness.accepted > 100
    assert harness.engine.stats().probes.count > 0

    same_prefixes = run.drafts.keys() & waiting.drafts.keys()
    assert len(same_prefixes) > 50
    for key in same_prefixes:
        num_nodes = min(len(run.drafts[key]), len(waiting.drafts[key]))
        assert run.drafts[key][:num_nodes] == waiting.drafts[key][:num_nodes]


@pytest.mark.parametrize(("drafter", "swap_size"), [("model", 0), ("eagle3", 4 << 20)], indirect=["drafter"])
def test_branching_drafts_overlap_beside_preemption_and_swap(tiny, plain, drafter, swap_size):
    def k_at(step):
        return 0 if step % 20 < 3 else 4

    run, harness = serve_overlapped(tiny, [drafter], k_at, swap_size=swap_size, **SMALL_CACHE)
    assert_same_bits(run, plain)
    assert run.overlapped_share > 0.7
    assert harness.accepted > 100

    stats = harness.engine.stats()
    assert stats.preemptions
    assert bool(stats.swaps) == bool(swap_size)


@pytest.fixture(scope="module", params=["gemma4-moe", "qwen3.5"])
def hybrid(request, tmp_path_factory):
    """A model with window pages or state pages, and its plain run."""
    folder = tmp_path_factory.mktemp("hybrid")
    all_cases()[request.param].write(folder)
    harness = Harness(CpuKernels(1), folder, (), LIMITS, kv_cache_size=16 << 20)
    return folder, serve(harness, k=0, overlap=False)


@pytest.mark.parametrize(("drafter", "swap_size"), [("model", 0), ("eagle3", 16 << 20)], indirect=["drafter"])
def test_a_hybrid_models_drafts_overlap_beside_preemption_and_swap(hybrid, drafter, swap_size):
    def k_at(step):
        return 0 if step % 20 < 3 else 4

    folder, plain = hybrid
    cache = Harness(CpuKernels(1), folder, [drafter], LIMITS, max_context=208).engine.runner.graph_runner.cache
    size = cache.layout.num_pages_for(208) * cache.memory.shape[1]
    run, harness = serve_overlapped(folder, [drafter], k_at, swap_size=swap_size, max_context=208, kv_cache_size=size)
    assert_same_bits(run, plain)
    assert run.num_shifted_drafts > 20
    assert harness.accepted > 50

    stats = harness.engine.stats()
    assert stats.preemptions
    assert bool(stats.swaps) == bool(swap_size)


@pytest.mark.parametrize("drafter", ["dflash"], indirect=True)
def test_steps_that_draft_blocks_overlap(tiny, plain, drafter):
    run, harness = serve_overlapped(tiny, [drafter], k=3)
    assert_same_bits(run, plain)
    assert run.num_shifted_drafts > 20
    assert harness.accepted > 100


def launches_per_step(model, drafter, k):
    """Of one sampled stream whose steps overlap. A GPU's host spends some microseconds on each."""
    device = DeferredDevice()
    with device.separate_memory():
        engine = Harness(device, model, [drafter], LIMITS, async_output=True, force_k=True).engine
    engine.runner.overlap.enabled = True
    engine.handle(RuntimeConfig(k, 0.0))
    engine.handle(AddRequest(0, (1, 2, 3), 200, HOT))

    counts = []
    with device.deferring(), mock.patch.object(prober, "MIN_MEAN_SPACING", 10**9):
        for _ in range(20):
            num_queued = device.num_queued
            engine.step()
            counts.append(device.num_queued - num_queued)
    assert engine.stats().accepted_by_depth[k - 1] > 0
    assert device.num_waits == len(counts)
    return statistics.median(counts)


@pytest.mark.parametrize(
    ("drafter", "max_launches"),
    [("model", 55), ("medusa", 52), ("eagle3", 88), ("dflash", 48), ("mtp", 67)],
    indirect=["drafter"],
)
def test_a_step_with_three_levels_stays_within_its_budget_of_launches(tiny, tmp_path, drafter, max_launches):
    model = RandomMtp("glm-4.5-air-odd", tmp_path).folder if drafter.type == "mtp" else tiny
    assert launches_per_step(model, drafter, k=3) <= max_launches
