"""Everything works for every family. The cases are in tests/support/family_cases."""

import json
import random
from dataclasses import replace
from functools import cached_property

import pytest

from engine_harness import Harness, Oracle, assert_same_bits
from family_harness import all_cases, reference_logprobs
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_api.pod import StartError
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import Shard
from specfleet_runtime.loading.quantization.int8 import INT8
from specfleet_runtime.models import registry
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode
from thread_ranks import read_sharded
from transformers_reference import divergence, load, read_with

CASES = all_cases()
SHIPPED_FAMILIES = set(registry.FAMILIES.values())  # The GPU benchmark registers another when its tests run.
TOKENS = random.Random(0).choices(range(256), k=200)
# Each prompt ends just short of a page's edge, so that its output needs more pages.
PROMPTS = [TOKENS[:187], TOKENS[60:119], TOKENS[70:192]]
NUM_OUTPUT_TOKENS = 72
NUM_SHORT_OUTPUT_TOKENS = 18
SAMPLING = SamplingParams(0.8, seed=5)
CACHE_BYTES = 16 << 20
WEIGHTS_AND_CACHE = [
    ("checkpoint", "fp8"),
    pytest.param("fp8", "bf16", marks=pytest.mark.slow),
    pytest.param("int8", "int8", marks=pytest.mark.slow),
]


class MixedOracle(Oracle):
    """Drafts trees that branch, chains that are right and chains that go wrong, as some models verify only chains."""

    def nodes_for(self, request):
        tree = super().nodes_for(request)
        num_generated = request.prefix_len - next(len(x) for x in PROMPTS if request.sequence.tokens[: len(x)] == x)
        if num_generated > 1 and num_generated % 2:
            return tree

        tokens = [node.token for node in tree[1::2]]
        if num_generated % 4 == 2 and tokens:
            tokens[len(tokens) // 2] ^= 1
        return [DraftNode(token, depth - 1 if depth else ROOT, 0.9, ()) for depth, token in enumerate(tokens)]


class Subject:
    """One case's checkpoint, and the results that its tests share."""

    def __init__(self, case, folder):
        self.case = case
        self.folder = folder
        self.expected = reference_logprobs(case.write(folder), TOKENS)
        self._plain_outputs = {}

    @cached_property
    def architecture(self):
        return registry.describe(Checkpoint(str(self.folder)))

    def error(self, logprobs):
        """Where two experts almost tie, rounding may choose the other, and that token's logits move."""
        errors = (logprobs - self.expected).abs().amax(1)
        return errors.quantile(0.95 if self.architecture.has_experts else 1.0)

    def engine(self, weights="checkpoint", kv_cache="fp8", **settings):
        """Returns an engine whose drafter knows the outputs, and those outputs: each alone, with no speculation."""
        oracle = MixedOracle()
        settings = {"weights": weights, "kv_cache": kv_cache, "kv_cache_size": CACHE_BYTES} | settings
        harness = Harness(CpuKernels(1), self.folder, [oracle], warm=False, max_context=320, **settings)
        if (weights, kv_cache) not in self._plain_outputs:
            self._plain_outputs[weights, kv_cache] = [generate(harness, [prompt], 0)[0] for prompt in PROMPTS]
        plain = self._plain_outputs[weights, kv_cache]
        oracle.texts = [prompt + output.tokens for prompt, output in zip(PROMPTS, plain, strict=True)]
        return harness, plain


def generate(harness, prompts, k, length=NUM_OUTPUT_TOKENS, tenant=None):
    return harness.generate(prompts, length, k, SAMPLING, tenant=tenant)


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    written = {}

    def get(name):
        if name not in written:
            written[name] = Subject(CASES[name], tmp_path_factory.mktemp(name))
        return written[name]

    return get


@pytest.fixture(params=CASES)
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] if case.is_variant else []) for name, case in CASES.items()]
)
def served(request, subjects):
    """The subject of a test that starts engines."""
    return subjects(request.param)


def test_every_family_has_a_case_that_all_the_quick_checks_run_on(subjects):
    configs = [subjects(name).folder / "config.json" for name, case in CASES.items() if not case.is_variant]
    covered = {registry.FAMILIES[json.loads(config.read_text())["model_type"]] for config in configs}
    assert covered == SHIPPED_FAMILIES


def test_the_logits_match_transformers(subject):
    assert subject.error(read_with(load(subject.folder, threads=1), TOKENS)) < subject.case.max_error


def test_fp8_weights_and_cache_stay_close_to_transformers(subject):
    ours = read_with(load(subject.folder, fp8=True, threads=1), TOKENS, fp8_cache=True)
    assert divergence(ours, subject.expected) < subject.case.max_fp8_divergence


@pytest.mark.slow
def test_int8_stays_closer_to_transformers_than_fp8_may(served):
    ours = read_with(load(served.folder, threads=1, weight_format=INT8), TOKENS)
    assert divergence(ours, served.expected) < served.case.max_fp8_divergence / 4


@pytest.mark.slow
def test_int8_is_as_close_on_two_tensor_ranks_and_takes_the_planned_bytes(served):
    ours = read_sharded(served.folder, 2, tokens=TOKENS, weight_format=INT8)
    assert divergence(ours, served.expected) < served.case.max_fp8_divergence / 4
    assert_predicted_bytes_are_exact(served.folder, fp8=False, tp_size=2, pp_size=1, weights="int8")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.features_off])
def test_the_comparison_would_notice_a_missing_feature(subjects, name):
    subject = subjects(name)
    for changes in subject.case.features_off:
        without = reference_logprobs(subject.case.build(**changes), TOKENS)
        assert subject.error(without) > 2 * subject.case.max_error, changes


def test_two_tensor_ranks_match_transformers(subject):
    assert subject.error(read_sharded(subject.folder, 2, tokens=TOKENS)) < subject.case.max_error


@pytest.mark.parametrize(
    ("fp8", "tp_size", "pp_size"), [(True, 1, 1), pytest.param(False, 2, 2, marks=pytest.mark.slow)]
)
def test_the_plan_gives_the_bytes_of_the_loaded_model(served, fp8, tp_size, pp_size):
    if served.architecture.per_layer_embedding:
        pp_size = 1
    assert_predicted_bytes_are_exact(served.folder, fp8, tp_size, pp_size)


def test_a_pipeline_is_refused_for_a_model_with_per_layer_embeddings(subjects):
    with pytest.raises(StartError, match="runs in one pipeline stage"):
        load(subjects("gemma4-e2b").folder, threads=1, shard=Shard(pp_size=2))


@pytest.mark.parametrize(("weights", "kv_cache"), WEIGHTS_AND_CACHE)
def test_logit_bits_do_not_depend_on_k_the_batch_or_a_reused_prefix(served, weights, kv_cache):
    harness, plain = served.engine(weights, kv_cache)
    length = NUM_SHORT_OUTPUT_TOKENS
    plain = [replace(output, tokens=output.tokens[:length], logits=output.logits[:length]) for output in plain]

    assert_same_bits(generate(harness, PROMPTS, 0, length), plain)
    for k in (1, 3, 5):
        for batch in (slice(1), slice(None)):
            num_accepted = harness.accepted
            assert_same_bits(generate(harness, PROMPTS[batch], k, length), plain[batch])
            assert harness.accepted > num_accepted
        assert harness.engine.stats().accepted_by_depth[k - 1] > 0

    generate(harness, PROMPTS[:1], 3, length, tenant="returning")
    again = generate(harness, PROMPTS[:1], 3, length, tenant="returning")
    assert again[0].cached > 0
    assert_same_bits(again, plain[:1])


@pytest.mark.parametrize("swap_size", [0, CACHE_BYTES], ids=["recomputed", "swapped"])
def test_logit_bits_survive_preemption(served, swap_size):
    harness, plain = served.engine(swap_size=swap_size)
    pool = harness.engine.scheduler.kv_cache.pool
    taken = []

    def take_free_pages_until_a_preemption(step):
        """No one size of cache would make every kind of model run out of pages. The victim's own are taken too."""
        stats = harness.engine.stats()
        if stats.running == len(PROMPTS) and not stats.preemptions:
            taken.extend(pool.allocate(pool.num_free))
        elif taken:
            pool.free(taken + pool.allocate(pool.num_free))
            taken.clear()
        return 3

    assert_same_bits(generate(harness, PROMPTS, take_free_pages_until_a_preemption), plain)
    stats = harness.engine.stats()
    assert stats.preemptions > 0
    assert bool(stats.swaps) == bool(swap_size)
    assert harness.accepted > 0
