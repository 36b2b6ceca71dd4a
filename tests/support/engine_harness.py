"""Runs a whole engine in this process, on any back end, and records the logits behind every committed token."""

import itertools
from dataclasses import dataclass, field
from unittest import mock

import torch

from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode, DraftProposal
from specfleet_runtime.spec_decode.drafters.suffix import SuffixDrafter

GREEDY = SamplingParams()
SUFFIX = DrafterSettings("suffix")
DEFAULT_SETTINGS = {"kv_cache_size": 4 << 20}


@dataclass
class RecordedOutput:
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)  # a row for each token
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached: int = 0  # prompt tokens that were found in the prefix cache
    finish: str | None = None  # the finish reason
    error: str | None = None

    def same_bits(self, other):
        return (
            self.tokens == other.tokens
            and self.logprobs == other.logprobs
            and self.prompt_logprobs == other.prompt_logprobs
            and torch.equal(torch.stack(self.logits), torch.stack(other.logits))
        )


class Oracle(SuffixDrafter):
    """A drafter that knows the outputs. Each true token is the second child, behind a likelier wrong one.

    So every accepted path branches, and its keys and values have to be moved.
    """

    def __init__(self):
        super().__init__()
        self.texts = []  # the tokens of each prompt, followed by those of its output

    def propose(self, requests, budget):
        return DraftProposal([self.nodes_for(request) for request in requests], 0.0)

    def nodes_for(self, request):
        prefix = request.sequence.tokens[: request.prefix_len]
        text = next((text for text in self.texts if text[: request.prefix_len] == prefix), [])
        nodes = []
        parent = ROOT
        for token in text[request.prefix_len : request.prefix_len + request.max_depth]:
            wrong_token = token ^ 1
            nodes.append(DraftNode(wrong_token, parent, 0.51, ()))
            nodes.append(DraftNode(token, parent, 0.49, ()))
            parent = len(nodes) - 1
        return nodes


class FallibleOracle(Oracle):
    """Drafts trees, and chains of which some go wrong part of the way."""

    def nodes_for(self, request):
        tree = super().nodes_for(request)
        if request.prefix_len % 3 == 0:
            return tree
        wrong_depth = request.prefix_len % 11
        tokens = [node.token ^ (depth == wrong_depth) for depth, node in enumerate(tree[1::2])]
        return [DraftNode(token, depth - 1 if depth else ROOT, 0.9, ()) for depth, token in enumerate(tokens)]


class Harness:
    """Uses a cost model in which drafts always pay, so that a test does not depend on the machine's timing.

    `drafters` are `DrafterSettings` or ready-made drafters. `limits` makes forward passes smaller. `warm=False` is for
    Triton's interpreter, which is too slow to warm every bucket. `async_output=True` makes a CPU draft as a GPU does.
    Any other keyword is a field of `EngineSettings`.
    """

    def __init__(
        self,
        kernels,
        model,
        drafters=(SUFFIX,),
        limits=None,
        warm=True,
        async_output=None,
        process_group=None,
        **settings,
    ):
        configured = tuple(drafter for drafter in drafters if isinstance(drafter, DrafterSettings))
        ready_made = [lambda target, drafter=drafter: drafter for drafter in drafters if drafter not in configured]
        engine_settings = EngineSettings(str(model), drafters=configured, **DEFAULT_SETTINGS | settings)
        with (
            mock.patch.dict(BATCH_LIMITS, {kernels.device.type: limits} if limits else {}),
            mock.patch.object(CostModel, "measure", _cost_model_where_drafts_pay),
            mock.patch.object(kernels, "needs_self_check", False),
            mock.patch.object(GraphRunner, "warm", GraphRunner.warm if warm else lambda self: None),
        ):
            self.engine = Engine(engine_settings, kernels, process_group, ready_made)

        if async_output is not None:
            self.engine.runner.token_buffer.async_output = async_output
        # An overlapped step would overwrite the logits before they were recorded.
        self.engine.runner.overlap.enabled = False
        self.learning = engine_settings.learning
        self._request_ids = itertools.count(1)

    @property
    def accepted(self):
        """The number of draft tokens accepted so far."""
        return sum(self.engine.stats().accepted_by_depth)

    def generate(
        self, prompts, max_tokens, k, sampling=GREEDY, stop_tokens=(), min_acceptance=0.0, tenant=None, begun=()
    ):
        """Completes the prompts as one batch. `k` may be a function of the step's number, and `sampling` a list.

        Unless `tenant` is given, each request has a tenant of its own, and so gets nothing from the prefix cache.
        `begun` has the tokens with which another engine has begun each output.
        """
        recorded = {}
        for index, prompt in enumerate(prompts):
            assert len(prompt) + max_tokens <= self.engine.info.max_context  # The server checks this too.
            request_id = next(self._request_ids)
            recorded[request_id] = RecordedOutput()
            request = AddRequest(
                request_id,
                tuple(prompt),
                max_tokens,
                sampling=sampling[index] if isinstance(sampling, list) else sampling,
                stop_tokens=frozenset(stop_tokens),
                tenant=tenant or str(request_id),
                output_tokens=tuple(begun[index]) if begun else (),
            )
            self.engine.handle(request)

        step = 0
        while not self.engine.is_idle:
            self.engine.handle(RuntimeConfig(k(step) if callable(k) else k, min_acceptance, learning=self.learning))
            self._step(recorded)
            step += 1
        return list(recorded.values())

    def _step(self, recorded):
        graph_runner = self.engine.runner.graph_runner
        with mock.patch.object(graph_runner, "launch", wraps=graph_runner.launch) as launch:
            outputs = self.engine.step()

        for output in outputs:
            record = recorded[output.request_id]
            record.logits += self._logits_behind(output, batch=launch.call_args.args[0])
            record.tokens += output.tokens
            record.logprobs += output.logprobs
            record.prompt_logprobs += output.prompt_logprobs
            record.cached += output.num_cached_tokens
            record.finish = output.finish_reason
            record.error = output.error

    def _logits_behind(self, output, batch):
        """Finds each new token's row of logits by walking down the draft tree, without trusting the runner's path."""
        graph_runner = self.engine.runner.graph_runner
        sequence = self.engine.runner._sequences[output.request_id]
        old_length = len(sequence.tokens) - len(output.tokens)
        tree_rows = [
            row
            for row, (owner, position) in enumerate(batch.sample_positions)
            if owner is sequence and position >= old_length
        ]
        input_ids = graph_runner.input_ids.tolist()

        logits = []
        current_rows = tree_rows[:1]  # These stand for the text so far. Siblings with equal tokens make several.
        for token in output.tokens:
            logits.append(graph_runner.logits[current_rows[0], : self.engine.info.vocab_size].cpu().clone())
            current_masks = {batch.tree_masks[batch.logits_indices[row]] for row in current_rows}
            children = [row for row in tree_rows if _parent_mask(batch.tree_masks[row]) in current_masks]
            current_rows = [row for row in children if input_ids[row] == token]
        return logits


def assert_same_bits(outputs, expected):
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert all(output.same_bits(other) for output, other in zip(outputs, expected, strict=True))


def oracle_for(prompts, outputs):
    oracle = Oracle()
    oracle.texts = [prompt + output.tokens for prompt, output in zip(prompts, outputs, strict=True)]
    return oracle


def _cost_model_where_drafts_pay(graph_runner, num_pages):
    """The target model takes a second, and a draft model or one more token takes almost nothing."""
    is_target = graph_runner.sampled_buffer.shape[1] == 1  # A drafter samples several candidates.
    fixed_seconds = 1.0 if is_target else 0.0
    batch_sizes = range(graph_runner.limits.max_num_tokens + 1)
    return CostModel(tuple(fixed_seconds + 1e-4 * num_tokens for num_tokens in batch_sizes))


def _parent_mask(mask):
    own_bit = 1 << (mask.bit_length() - 1)
    return mask ^ own_bit
