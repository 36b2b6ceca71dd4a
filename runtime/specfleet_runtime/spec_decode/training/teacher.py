"""Generates the training data with the serving engine, and assembles what the recorder sees of it into traces.

The kernels are row-invariant, so a completion and its trace depend neither on the rest of the batch nor on where a run
was interrupted.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from specfleet_api.settings import EngineSettings
from specfleet_kernels.interface import Kernels
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models import registry
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.eagle3.config import default_hidden_state_layers
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.training.corpus import CompletedPrompt, CompletionTrace, CorpusPrompt
from specfleet_runtime.spec_decode.training.recorder import RecordedTokens, RecordingDrafter
from specfleet_runtime.spec_decode.training.settings import DataSettings


@dataclass
class _OpenCompletion:
    """Each list has an item for each output token."""

    tokens: list[int] = field(default_factory=list)
    hidden_states: list[Tensor] = field(default_factory=list)  # [recorded layers, hidden_size]
    top_tokens: list[Tensor] = field(default_factory=list)
    top_probs: list[Tensor] = field(default_factory=list)

    def trace(self) -> CompletionTrace:
        hidden_states = torch.stack(self.hidden_states)
        return CompletionTrace(
            tokens=torch.tensor(self.tokens),
            aux_hidden_states=hidden_states[:, :-1].flatten(1).clone(),
            final_hidden_states=hidden_states[:, -1].clone(),
            top_tokens=torch.stack(self.top_tokens),
            top_probs=torch.stack(self.top_probs),
        )


@dataclass
class _OpenPrompt:
    prompt: CorpusPrompt
    aux_hidden_states: Tensor  # [all tokens but the last, EAGLE-3's layers, hidden_size]
    completions: dict[int, _OpenCompletion] = field(default_factory=dict)  # those in the engine, by choice index
    traces: dict[int, CompletionTrace] = field(default_factory=dict)  # those that have ended, by choice index

    def completed(self) -> CompletedPrompt:
        traces = [self.traces[choice_index] for choice_index in range(self.prompt.num_completions)]
        return CompletedPrompt(self.prompt, self.aux_hidden_states.flatten(1), traces)


class Teacher:
    """Each prompt is a tenant of its own, so only its completions share its cached pages.

    Every position of a prompt is therefore computed, and recorded, for at least one of them.
    """

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, settings: DataSettings, stop_tokens: frozenset[int]
    ) -> None:
        self._settings = settings
        self._stop_tokens = stop_tokens
        self._open_prompts: dict[str, _OpenPrompt] = {}  # by tenant

        architecture = registry.describe(checkpoint)
        self._hidden_size = architecture.hidden_size
        self._aux_layers = default_hidden_state_layers(architecture.num_layers)
        self.max_context = min(settings.max_prompt_tokens + settings.max_tokens, architecture.max_model_len)

        def create_recorder(target: TargetModel) -> RecordingDrafter:
            return RecordingDrafter(target, (*self._aux_layers, architecture.num_layers), self._add_record)

        engine_settings = EngineSettings(
            model=checkpoint.name,
            revision=checkpoint.commit,
            adapter=checkpoint.adapter.name if checkpoint.adapter else None,
            adapter_revision=checkpoint.adapter.commit if checkpoint.adapter else None,
            weights=settings.weights,
            activations=settings.activations,
            swap_size=0,
            max_context=self.max_context,
            drafters=(),
            k=0,
        )
        self._engine = Engine(engine_settings, kernels, extra_drafters=[create_recorder])

    def generate(self, prompts: Iterable[CorpusPrompt]) -> Iterator[CompletedPrompt]:
        """Yields each prompt once all its completions have ended. Only one batch of requests is open at a time."""
        max_requests = self._engine.runner.graph_runner.limits.max_num_seqs
        unsent = self._requests(prompts)
        running: dict[int, AddRequest] = {}
        while True:
            while len(running) < max_requests and (request := next(unsent, None)):
                running[request.request_id] = request
                self._engine.handle(request)
            if not running:
                return

            for output in self._engine.step():
                request = running[output.request_id]
                open_prompt = self._open_prompts[request.tenant]
                choice_index = request.sampling.choice_index
                open_prompt.completions[choice_index].tokens += output.tokens
                if not output.is_finished:
                    continue
                del running[output.request_id]
                open_prompt.traces[choice_index] = open_prompt.completions.pop(choice_index).trace()
                if len(open_prompt.traces) == open_prompt.prompt.num_completions:
                    yield self._open_prompts.pop(request.tenant).completed()

    def _requests(self, prompts: Iterable[CorpusPrompt]) -> Iterator[AddRequest]:
        """Opens each prompt and each completion as its request is taken."""
        settings = self._settings
        for prompt in prompts:
            tenant = str(prompt.index)
            shape = (len(prompt.tokens) - 1, len(self._aux_layers), self._hidden_size)
            open_prompt = _OpenPrompt(prompt, torch.empty(shape, dtype=torch.bfloat16))
            self._open_prompts[tenant] = open_prompt

            for choice_index in range(prompt.num_completions):
                open_prompt.completions[choice_index] = _OpenCompletion()
                sampling = SamplingParams(
                    temperature=0.0 if choice_index == 0 else settings.temperature,
                    seed=(settings.seed << 32) | prompt.index,
                    choice_index=choice_index,
                )
                yield AddRequest(
                    request_id=prompt.index * settings.answers + choice_index,
                    prompt=tuple(prompt.tokens),
                    max_tokens=settings.max_tokens,
                    sampling=sampling,
                    stop_tokens=self._stop_tokens,
                    tenant=tenant,
                )

    def _add_record(self, record: RecordedTokens) -> None:
        open_prompt = self._open_prompts[record.sequence.tenant]
        # The slice is cut short, or is empty, where the record runs past the prompt.
        prompt_rows = open_prompt.aux_hidden_states[record.start : record.start + len(record.hidden_states)]
        prompt_rows.copy_(record.hidden_states[: len(prompt_rows), :-1])

        # Tokens that are computed again after a preemption have no logits, so each output token is added once.
        completion = open_prompt.completions[record.sequence.sampling.choice_index]
        first_with_logits = len(record.hidden_states) - len(record.top_tokens)
        completion.hidden_states += record.hidden_states[first_with_logits:].clone().unbind()
        completion.top_tokens += record.top_tokens.unbind()
        completion.top_probs += record.top_probs.unbind()
