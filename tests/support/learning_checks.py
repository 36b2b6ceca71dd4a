"""Tests of an engine that learns a drafter, for any back end."""

import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import tiny_model
from engine_harness import Harness, assert_same_bits
from overlap_checks import SAMPLINGS, serve
from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine.messages import AddRequest, LearnedDrafter
from specfleet_runtime.loading.padding import pad
from specfleet_runtime.runner.startup import build
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import config_for
from specfleet_runtime.spec_decode.drafters.recurrent.model import RecurrentModel
from specfleet_runtime.spec_decode.learning import memory, session, trainer
from specfleet_runtime.spec_decode.training.recurrent import Chains, RecurrentModule
from specfleet_runtime.spec_decode.training.target import TargetWeights

MAX_ROUNDS = 30
SMALL_SIZES = [
    (session, {"MIN_SAMPLES_TO_START": 128, "NUM_TRIAL_SAMPLES": 200, "MIN_ROUND_SECONDS": 0}),
    (trainer, {"CPU_BATCH_SIZE": 96, "GPU_BATCH_SIZE": 96, "LEARNING_RATE": 1e-2, "MAX_DRAWS_PER_SAMPLE": 12}),
    (memory, {"MAX_RESERVOIR_SAMPLES": 2048}),
]


@contextmanager
def small_sizes():
    """With these, a few hundred tokens make a round of training and a trial."""
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for module, values in SMALL_SIZES:
            stack.enter_context(mock.patch.multiple(module, **values))
        yield


def prompts(seed, count=8):
    rng = random.Random(seed)
    return [rng.choices(range(256), k=rng.randint(3, 12)) for _ in range(count)]


def learn_while_idle(harness):
    while harness.engine.learn():
        pass


def learn_until(harness, is_done, first_seed=1000):
    """Serves new prompts, and lets the engine learn between the batches."""
    for seed in range(first_seed, first_seed + MAX_ROUNDS):
        harness.generate(prompts(seed), 32, k=3)
        while harness.engine.learn():
            if is_done(harness.engine.stats().learning):
                return
    raise AssertionError(f"it never got there: {harness.engine.stats().learning}")


def learn_drafters(harness, count):
    """Returns the weights of each drafter that took over."""
    published = []
    for number in range(1, count + 1):
        learn_until(harness, lambda stats, number=number: stats.num_improvements == number, 1000 * number)
        published.append(harness.engine.learner.take_new_weights())
    return published


def install(harness, weights):
    harness.engine.handle(LearnedDrafter(weights))
    assert harness.engine.learner.work()


class LearningChecks:
    """Subclass this in a test module that has the fixtures `kernels` and `learned`, which is two drafters' weights."""

    def test_logits_keep_their_bits_while_drafters_are_installed_swapped_and_dropped(self, kernels, tiny, learned):
        batch = prompts(1, count=4)
        samplings = [SamplingParams(), SamplingParams(), *SAMPLINGS[1:]]
        expected = Harness(kernels, tiny, ()).generate(batch, 80, k=0, sampling=samplings)

        harness = Harness(kernels, tiny, ())
        harness.learning = "hold"
        swaps = {4: learned[0], 12: learned[1], 20: b"", 24: learned[1]}
        accepted_at = {}

        def swap_between_steps(step):
            accepted_at[step] = harness.accepted
            if step in swaps:
                install(harness, swaps[step])
            return 3

        assert_same_bits(harness.generate(batch, 80, swap_between_steps, samplings), expected)
        assert 0 == accepted_at[4] < accepted_at[12] < accepted_at[20] == accepted_at[24] < harness.accepted

    def test_steps_that_overlap_are_learned_from_and_drafted_for(self, kernels, tiny):
        def script(seed):
            batch = enumerate(prompts(seed), start=100 * seed)
            return {0: [AddRequest(index, tuple(prompt), 32, SAMPLINGS[0]) for index, prompt in batch]}

        with small_sizes():
            harness = Harness(kernels, tiny, (), async_output=True, learning="train")
            for seed in range(1, MAX_ROUNDS):
                serve(harness, overlap=True, script=script(seed), k=3)
                learn_while_idle(harness)
                if harness.engine.stats().learning.num_improvements >= 2:
                    break
            accepted_before = harness.accepted
            outputs, num_overlapped = serve(harness, overlap=True, script=script(0), k=3)

        assert outputs == serve(Harness(kernels, tiny, ()), overlap=False, script=script(0))[0]
        assert num_overlapped > 5
        assert harness.accepted - accepted_before > 3


def random_head(config, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in config.tensor_shapes().items():
        values = torch.randn(shape, generator=generator)
        tensors[name] = (values.abs() + 0.5 if name.endswith("scales") else values / shape[-1] ** 0.5).bfloat16()
    target_ids = torch.randperm(config.vocab_size, generator=generator)[: config.draft_vocab_size]
    return tensors | {"target_ids": target_ids}


def check_a_captured_head_follows_its_module_after_each_swap(kernels, folder):
    """The hidden size and the draft vocabulary both need padding, and the second level takes its parents crosswise."""
    tiny_model.write(folder, hidden_size=48, num_hidden_layers=1)
    target = build._load_target(EngineSettings(str(folder)), kernels, None)
    config = config_for(target, draft_vocab_size=100)
    model = RecurrentModel(config, target, max_rows=2)

    hidden_states = torch.randn(3, 48, generator=torch.Generator().manual_seed(0))
    final_states = pad(hidden_states, 1).to(kernels.device)
    rows, first, second, parents = (
        torch.tensor(values, dtype=torch.int32, device=kernels.device) for values in ([2, 0], [7, 9], [30, 20], [1, 0])
    )

    def two_levels():
        model.start(final_states, rows)
        model.advance(first, parent_rows=None)
        model.advance(second, parents)

    graph = kernels.capture(two_levels)
    table = TargetWeights(target.checkpoint).embeddings
    chains = Chains(hidden_states[[0, 2]], [table[[9, 7]], table[[30, 20]]], [])
    for seed in range(2):
        tensors = random_head(config, seed)
        model.set_weights(tensors)
        graph()
        module = RecurrentModule.from_tensors(config, tensors, torch.device("cpu")).requires_grad_(False)
        _, states = module(chains)
        expected = states @ module.lm_head_weight.T + module.lm_head_bias
        torch.testing.assert_close(model.logits[:, :100].cpu(), expected, rtol=0, atol=0.05)
