"""Seeded traffic through whole engines whose models have window pages or state pages.

Each seed chooses a drafter, the size of the cache, swap, the batch's limits and whether steps overlap. A request's
log-probabilities, which depend on every logit, must always have the bits that they have when it runs alone.
"""

import contextlib
import random
from collections import defaultdict
from dataclasses import replace

import pytest

import random_heads
from deferred_device import DeferredDevice
from engine_harness import SUFFIX, FallibleOracle, Harness
from family_harness import all_cases
from hybrid_scheduling import assert_references_are_exact
from random_dflash import RandomDflash
from random_mtp import RandomMtp
from ranks import sharded
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.engine.messages import AbortRequest, AddRequest, RuntimeConfig
from specfleet_runtime.engine.scheduler import Scheduler
from specfleet_runtime.kv_cache.hybrid_manager import create_manager
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models import registry
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling.params import SamplingParams

MAX_CONTEXT = 512
NUM_ARRIVALS = 12
MAX_STEPS = 5000
MAX_EXTRA_SEEDS = 30
POOL_SIZES = [1, 1, 3, 1.3, 6]  # as multiples of what the longest request needs
SLOW_MODELS = ["qwen3.5", "qwen3-next", "gemma3", "gemma4-text", "gemma4-moe", "gpt-oss", "llama4-scout"]
ROOMY = 32 << 20
# At this temperature the shared noise decides most tokens, so even random drafters are often right.
HOT = SamplingParams(temperature=5.0, logprobs=2)
LIMITS = [
    BatchLimits(max_num_tokens=32, max_num_seqs=3, max_num_logits=32, max_mixed_prefill_tokens=21),
    BatchLimits(max_num_tokens=80, max_num_seqs=6, max_num_logits=48, max_mixed_prefill_tokens=50),
]
DRAFTERS = [["oracle"], ["eagle3"], ["model"], ["suffix", "mtp"], ["medusa"], ["dflash"], ["suffix", "model"]]


class Subject:
    """A model, requests that share prefixes in every way, and what each gets alone."""

    def __init__(self, name, tiny, new_folder):
        self.folder = new_folder("model")
        self.drafters = {"suffix": SUFFIX, "model": DrafterSettings("model", str(tiny))}
        if name.startswith("qwen"):
            RandomMtp(name, self.folder)
            self.drafters["mtp"] = DrafterSettings("mtp")
        else:
            all_cases()[name].write(self.folder)
        self._write_heads(new_folder)

        self.requests = []
        self.expected = []
        self.texts = []
        self._plain = Harness(CpuKernels(1), self.folder, (), warm=False, max_context=MAX_CONTEXT, kv_cache_size=ROOMY)
        rng = random.Random(0)
        start = rng.choices(range(256), k=330)
        for length in (2, 63, 64, 129, 330):
            text = self._add(start[:length], max_tokens=70)
            self._add([*text, 1, 2], max_tokens=30)  # the next turn
        self._add([*start[:200], 7], max_tokens=60)
        self._add([*start[:200], 8], max_tokens=5)
        self._add(start[:140], max_tokens=3, prompt_logprobs=1)
        self._add(start[:125], max_tokens=40, grammar="start: /[ -~]+/", min_tokens=40, frequency_penalty=2.0)
        # These end on a stop token, in the middle of a draft.
        self._add(start[:120], max_tokens=70, stop_tokens=range(0, 256, 16))
        self._add(start[:186], max_tokens=70, stop_tokens=range(1, 256, 16))

    def _write_heads(self, new_folder):
        config = registry.config_with_defaults(Checkpoint(str(self.folder)))
        folders = {kind: new_folder(kind) for kind in ("eagle3", "medusa", "dflash")}
        random_heads.eagle3(folders["eagle3"], config, draft_vocab_size=240)
        random_heads.medusa(folders["medusa"], config)
        dflash = RandomDflash(config["hidden_size"], config["vocab_size"], target_layer_ids=(0, 1))
        dflash.write_as_authors(folders["dflash"], config["num_hidden_layers"])
        self.drafters |= {kind: DrafterSettings(kind, str(folder)) for kind, folder in folders.items()}

    def _add(self, prompt, max_tokens, stop_tokens=(), **sampling):
        """Returns the prompt and its output."""
        params = replace(HOT, seed=len(self.requests), **sampling)
        (output,) = self._plain.generate([prompt], max_tokens, 0, params, stop_tokens)
        self.requests.append(AddRequest(0, tuple(prompt), max_tokens, params, frozenset(stop_tokens)))
        self.expected.append(output.prompt_logprobs + output.logprobs)
        self.texts.append(prompt + output.tokens)
        return self.texts[-1]

    def make_drafters(self, names):
        oracle = FallibleOracle()
        oracle.texts = self.texts[::-1]
        drafters = self.drafters | {"oracle": oracle}
        return [drafters[name] for name in names if name in drafters]


@contextlib.contextmanager
def random_engine(subject, seed):
    rng = random.Random(f"engine {seed}")
    drafter_names = DRAFTERS[seed % len(DRAFTERS)]
    overlaps = drafter_names != ["oracle"] and rng.random() < 0.6
    device = DeferredDevice() if overlaps else CpuKernels(1)
    with device.separate_memory() if overlaps else contextlib.nullcontext():
        harness = Harness(
            device,
            subject.folder,
            subject.make_drafters(drafter_names),
            rng.choice(LIMITS),
            warm=False,
            async_output=overlaps,
            max_context=MAX_CONTEXT,
            kv_cache_size=ROOMY,
            swap_size=ROOMY * (seed % 2),
        )
    engine = harness.engine
    engine.runner.overlap.enabled = overlaps
    engine.runner.graph_runner.cache.memory.fill_(0xFF)  # This is NaN in every type.
    with device.deferring() if overlaps else contextlib.nullcontext():
        yield engine


def random_arrivals(subject, rng):
    """Commands by step, and the index among the subject's requests of each request id."""
    commands = defaultdict(list)
    indices = []
    step = 0
    for _ in range(NUM_ARRIVALS):
        step += rng.choice([0, 1, 5, 20])
        index = rng.randrange(len(subject.requests))
        key = rng.choice([b"a", b"a", b"b"])
        parent_id = None
        for _ in range(rng.choice([1, 1, 1, 3])):
            request_id = len(indices)
            indices.append(index)
            request = subject.requests[index]
            commands[step].append(
                replace(request, request_id=request_id, tenant="shared", api_key_id=key, parent_id=parent_id)
            )
            parent_id = request_id if parent_id is None else parent_id
            if rng.random() < 0.15:
                commands[step + rng.randrange(30)].append(AbortRequest(request_id))
    return commands, indices


def serve_random_traffic(engine, subject, seed):
    rng = random.Random(seed)
    commands, indices = random_arrivals(subject, rng)
    shrink_pool(engine, POOL_SIZES[seed % len(POOL_SIZES)])
    outputs = defaultdict(list)
    for step in range(MAX_STEPS):
        if step % 15 == 0:
            engine.handle(RuntimeConfig(rng.choice([0, 1, 3, 5, MAX_SPAN_ROWS - 1]), 0.0))
        for command in commands.get(step, ()):
            engine.handle(command)
        for output in engine.step():
            outputs[output.request_id] += output.prompt_logprobs + output.logprobs
        assert_references_are_exact(engine.scheduler)
        if engine.is_idle and step >= max(commands):
            break

    aborted = {x.request_id for step_commands in commands.values() for x in step_commands if type(x) is AbortRequest}
    for request_id, index in enumerate(indices):
        length = len(outputs[request_id]) if request_id in aborted else None
        assert outputs[request_id] == subject.expected[index][:length], f"seed {seed}, request {request_id}"
    assert engine.is_idle


def shrink_pool(engine, num_longest_requests):
    """The bytes of a page depend on the drafter, so the cache is cut to size once it exists."""
    cache = engine.runner.graph_runner.cache
    num_pages = int(cache.layout.num_pages_for(MAX_CONTEXT) * num_longest_requests)
    assert num_pages <= cache.num_pages
    engine.scheduler = Scheduler(
        create_manager(num_pages, engine.runner.swap.num_pages, cache.layout),
        engine.runner.graph_runner.limits,
        engine.runner.cost_model,
        engine.scheduler.config,
        engine.stats(),
        engine.runner.num_stages,
    )


def seeds_until_everything_has_happened(all_stats, min_seeds):
    """Traffic depends a little on measured times, so no fixed list of seeds is sure to bring every kind of event."""
    for seed in range(min_seeds + MAX_EXTRA_SEEDS):
        yield seed
        num_swaps = sum(stats.swaps for stats in all_stats)
        num_recomputed = sum(stats.preemptions for stats in all_stats) - num_swaps
        num_hits = sum(stats.prefix_hits for stats in all_stats)
        assert sum(all_stats[-1].accepted_by_depth) > 0
        if seed + 1 >= min_seeds and num_swaps and num_recomputed and num_hits:
            return
    pytest.fail(f"There were {num_swaps} swaps, {num_recomputed} recomputations and {num_hits} cached tokens.")


@pytest.mark.parametrize(
    ("name", "min_seeds"),
    [("qwen3.5", 4), ("gpt-oss", 2), *(pytest.param(name, 21, marks=pytest.mark.slow) for name in SLOW_MODELS)],
)
def test_bits_survive_sharing_aborts_preemption_swap_and_overlap(name, min_seeds, tiny, tmp_path_factory):
    subject = Subject(name, tiny, tmp_path_factory.mktemp)
    all_stats = []
    for seed in seeds_until_everything_has_happened(all_stats, min_seeds):
        with random_engine(subject, seed) as engine:
            serve_random_traffic(engine, subject, seed)
        all_stats.append(engine.stats())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_bits_survive_the_same_traffic_in_a_pipeline(name, tiny, tmp_path_factory):
    subject = Subject(name, tiny, tmp_path_factory.mktemp)
    settings = {"max_context": MAX_CONTEXT, "kv_cache_size": ROOMY, "swap_size": ROOMY, "max_num_seqs": 5}
    with sharded(subject.folder, 1, 2, subject.make_drafters(["oracle"]), **settings) as harness:
        for seed in seeds_until_everything_has_happened([harness.engine.stats()], min_seeds=20):
            serve_random_traffic(harness.engine, subject, seed)
