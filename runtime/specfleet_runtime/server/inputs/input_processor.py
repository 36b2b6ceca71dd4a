"""Checks a request against the model, and makes an engine request and an output state for each of its completions."""

import hashlib
import itertools
from dataclasses import replace

from specfleet_api.stats import EngineInfo
from specfleet_protocol.errors import ContextTooLong, RequestError, model_dependent
from specfleet_protocol.outputs import PromptReport
from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.sampling.params import MAX_GREEDY_TEMPERATURE, SamplingParams
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.renderer import Renderer, TokenizedPrompt
from specfleet_runtime.server.inputs.token_bans import add_token_bans
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer, check_token_ids
from specfleet_runtime.server.outputs.detokenizer import IncrementalDetokenizer
from specfleet_runtime.server.outputs.harmony_parser import HarmonyParser
from specfleet_runtime.server.outputs.output_processor import CompletionState
from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock, ReasoningParser
from specfleet_runtime.server.outputs.tools.formats import HARMONY
from specfleet_runtime.server.outputs.tools.parser import ToolParser
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens
from specfleet_runtime.server.structured_output.grammar_builder import GrammarBuilder, wants_json

NUM_PROMPT_END_TOKENS = 128  # This many are enough to show whether a prompt has opened a reasoning block.
SEED_BITS = 63
MAX_LOGPROBS_PER_REQUEST = 2**22  # A completion of 128k tokens with 20 alternatives for each fits.


class InputProcessor:
    def __init__(
        self, tokenizer: ModelTokenizer, template: ChatTemplate, info: EngineInfo, scores_risk: bool = False
    ) -> None:
        self.renderer = Renderer(tokenizer, template, info)
        self._tokenizer = tokenizer
        self._template = template
        self._info = info
        self._scores_risk = scores_risk
        self._added_tokens = AddedTokens(tokenizer.backend, tokenizer.ll_tokenizer)
        self._grammar_builder = GrammarBuilder(tokenizer.ll_tokenizer, template.tool_format, self._added_tokens)
        self._request_ids = itertools.count()

    async def process(self, request: GenerationRequest, caller: bytes, arrived: float) -> list[CompletionState]:
        """Returns `n` completions for each prompt, or raises a `RequestError`. `caller` identifies the API key."""
        generation_config = self._tokenizer.generation_config
        vocab_size = self._info.vocab_size
        with model_dependent():
            request = generation_config.apply_defaults(request, vocab_size)
            check_token_ids(request.sampling.stop_token_ids, vocab_size, request.field_names.stop_token_ids)
            check_token_ids(request.sampling.logit_bias, vocab_size, request.field_names.logit_bias)
            check_token_ids(request.sampling.allowed_token_ids or (), vocab_size, "allowed_token_ids")
            check_token_ids(request.output.logprob_token_ids, vocab_size, "logprob_token_ids")
            prompts = await self.renderer.render(request)
        token_limits = [self._resolve_max_tokens(request, len(prompt.token_ids)) for prompt in prompts]
        _check_num_logprobs(request, prompts, token_limits)

        # Only requests of the same tenant share cached prefixes and grammars.
        tenant = hashlib.sha256(caller + request.cache_salt.encode()).hexdigest()
        reasoning = self._reasoning_block(request, prompts[0])
        grammar = await self._grammar_builder.build(request, reasoning, tenant, caller)
        if not grammar:  # A grammar decides for itself when the completion may end.
            request = generation_config.apply_min_tokens(request, min(token_limits))
        stop_token_ids = self._stop_token_ids(request, has_grammar=bool(grammar))
        shared_sampling = self._sampling_params(request, grammar)
        if request.sampling.allowed_token_ids or request.sampling.bad_words:
            with model_dependent():
                shared_sampling = await add_token_bans(shared_sampling, request, stop_token_ids, self.renderer)

        completions: list[CompletionState] = []
        for prompt_index, (prompt, max_tokens) in enumerate(zip(prompts, token_limits, strict=True)):
            sampling = shared_sampling
            if prompt_index:
                sampling = replace(sampling, seed=_seed(request, prompt_index))
            for choice_index in range(request.sampling.n):
                engine_request = AddRequest(
                    request_id=next(self._request_ids),
                    prompt=prompt.token_ids,
                    max_tokens=max_tokens,
                    sampling=_for_later_choice(sampling, request, choice_index) if choice_index else sampling,
                    stop_tokens=stop_token_ids,
                    tenant=tenant,
                    api_key_id=caller,
                    priority=request.priority,
                )
                if completions:
                    # The first completion stands for the whole request when the engine sheds load.
                    parent_id = completions[0].engine_request.request_id
                    engine_request = replace(engine_request, parent_id=parent_id, is_sheddable=False)
                choice = len(completions)
                completions.append(self._new_completion(request, engine_request, choice, prompt, reasoning, arrived))
        return completions

    def _resolve_max_tokens(self, request: GenerationRequest, num_prompt_tokens: int) -> int:
        max_context = self._info.max_context
        _check_fits_context(request, num_prompt_tokens, max_context)

        max_tokens = request.sampling.max_tokens
        if max_tokens is None:
            model_default = self._tokenizer.generation_config.max_tokens or max_context
            api_default = request.default_max_tokens or max_context
            max_tokens = min(model_default, api_default)
        max_tokens = min(max_tokens, max_context - num_prompt_tokens)
        if request.sampling.min_tokens > max_tokens:
            param = request.field_names.min_tokens
            raise RequestError(f"{param!r} is more than the {max_tokens} that the completion may have.", param=param)
        return max(max_tokens, 1)  # The engine needs one token even to only prefill the prompt.

    def _reasoning_block(self, request: GenerationRequest, prompt: TokenizedPrompt) -> ReasoningBlock | None:
        """Reasoning is parsed only in a chat. A text completion returns the model's text as it is."""
        if request.conversation is None:
            return None
        last_token_ids = prompt.token_ids[-NUM_PROMPT_END_TOKENS:]
        prompt_end = self._tokenizer.backend.decode(last_token_ids, skip_special_tokens=False)
        return self._template.reasoning_block_after(request.conversation, prompt_end)

    def _stop_token_ids(self, request: GenerationRequest, has_grammar: bool) -> frozenset[int]:
        token_ids = frozenset(request.sampling.stop_token_ids)
        if not request.sampling.ignore_eos:
            token_ids |= self._tokenizer.eos_token_ids
        if has_grammar and not token_ids:
            message = f"This model has no end token, so a grammar needs {request.field_names.stop_token_ids!r}."
            raise RequestError(message, model_dependent=True)
        return token_ids

    def _sampling_params(self, request: GenerationRequest, grammar: str | None) -> SamplingParams:
        options = request.sampling
        is_greedy = min(options.temperature, options.top_p) < MAX_GREEDY_TEMPERATURE
        uses_top_k = not is_greedy and 0 < options.top_k < self._info.vocab_size
        num_top_logprobs = request.output.num_top_logprobs
        if num_top_logprobs is None and self._scores_risk:
            num_top_logprobs = 0  # The risk score needs the log-probability of each chosen token, and no others.
        return SamplingParams(
            temperature=0.0 if is_greedy else options.temperature,
            top_p=1.0 if is_greedy else options.top_p,
            top_k=options.top_k if uses_top_k else 0,
            min_p=0.0 if is_greedy else options.min_p,
            seed=_seed(request, prompt_index=0),
            grammar=grammar,
            min_tokens=options.min_tokens,
            logit_bias=tuple(options.logit_bias.items()),
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            logprobs=num_top_logprobs,
            prompt_logprobs=_num_prompt_logprobs(request),
            logprob_token_ids=tuple(request.output.logprob_token_ids),
        )

    def _new_completion(
        self,
        request: GenerationRequest,
        engine_request: AddRequest,
        choice: int,
        prompt: TokenizedPrompt,
        reasoning: ReasoningBlock | None,
        arrived: float,
    ) -> CompletionState:
        tool_parser = None
        if request.conversation and request.conversation.callable_tools:
            schemas = {tool.name: tool.parameters for tool in request.conversation.callable_tools}
            tool_parser = ToolParser(
                self._template.tool_format,
                schemas,
                calls_at_start_only=wants_json(request),
                id_digits=lambda index: request.resume.random_digits(f"call {choice} {index}"),
            )

        detokenizer = IncrementalDetokenizer(
            self._tokenizer.backend,
            prompt=prompt.token_ids if _continues_prompt_text(request, reasoning) else (),
            # The tool parser needs special tokens, because some of them are the tags of calls.
            skip_special_tokens=request.output.skip_special_tokens and not tool_parser,
        )
        reasoning_parser: ReasoningParser | HarmonyParser | None = None
        if request.conversation and self._template.tool_format is HARMONY:
            reasoning_parser = HarmonyParser(reasoning, self._added_tokens.ids, has_tools=tool_parser is not None)
        elif reasoning:
            reasoning_parser = ReasoningParser(reasoning, self._added_tokens.ids)
        report = _prompt_report(request, prompt, engine_request.sampling)
        return CompletionState(
            request, engine_request, detokenizer, arrived, prompt.echo, tool_parser, reasoning_parser, report
        )


def _seed(request: GenerationRequest, prompt_index: int) -> int:
    """Unless the client has chosen a seed, each prompt has one of its own."""
    if request.sampling.seed is not None:
        return request.sampling.seed
    return int(request.resume.random_digits(f"seed {prompt_index}"), 16) % 2**SEED_BITS


def _num_prompt_logprobs(request: GenerationRequest) -> int | None:
    """How many alternatives the engine must find for each token of the prompt, for an echo and a report alike."""
    output = request.output
    if request.echoes_prompt and output.num_top_logprobs is not None:
        return max(output.num_top_logprobs, output.num_prompt_logprobs or 0)
    return output.num_prompt_logprobs


def _for_later_choice(sampling: SamplingParams, request: GenerationRequest, choice_index: int) -> SamplingParams:
    """A chat reports on its prompt only once, so its later completions can take the prompt from the prefix cache."""
    prompt_logprobs = None if request.conversation else sampling.prompt_logprobs
    return replace(sampling, choice_index=choice_index, prompt_logprobs=prompt_logprobs)


def _prompt_report(
    request: GenerationRequest, prompt: TokenizedPrompt, sampling: SamplingParams
) -> PromptReport | None:
    """Its log-probabilities, if it has any, are empty until the engine's first output."""
    has_logprobs = request.output.num_prompt_logprobs is not None and sampling.prompt_logprobs is not None
    if not (has_logprobs or request.output.return_token_ids or request.output.return_prompt_text):
        return None
    return PromptReport(prompt.token_ids, prompt.text, logprobs=() if has_logprobs else None)


def _continues_prompt_text(request: GenerationRequest, reasoning: ReasoningBlock | None) -> bool:
    """A chat message is a new text, which loses its leading space, unless a grammar asked for exactly that text."""
    if request.conversation is None or request.conversation.continue_final_message:
        return True
    begins_with_content = reasoning is None or reasoning.is_closed
    return request.constraint is not None and request.constraint.keeps_leading_space and begins_with_content


def _check_fits_context(request: GenerationRequest, num_prompt_tokens: int, max_context: int) -> None:
    param = request.field_names.of_prompt(request.prompts[0])
    if not num_prompt_tokens:
        raise RequestError(f"{param!r} is empty.", param=param)

    num_requested = 0 if request.clamps_max_tokens else request.sampling.max_tokens or 0
    num_available = max_context - num_prompt_tokens
    if num_available < 1:
        problem = f"the prompt has {num_prompt_tokens}, which leaves none for the completion. Shorten the prompt."
    elif num_requested > num_available:
        problem = (
            f"the request needs {num_prompt_tokens + num_requested}: "
            f"{num_prompt_tokens} in the prompt and {num_requested} for the completion. "
            f"Shorten the prompt, or lower {request.field_names.max_tokens} to {num_available}."
        )
    else:
        return
    message = f"This model's maximum context length is {max_context} tokens, and {problem}"
    raise ContextTooLong(message, param, tokens=num_prompt_tokens + max(num_requested, 1))


def _check_num_logprobs(request: GenerationRequest, prompts: list[TokenizedPrompt], token_limits: list[int]) -> None:
    output = request.output
    if output.num_top_logprobs is None and output.num_prompt_logprobs is None:
        return
    names = request.field_names
    num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)

    num_in_choices = 0
    if output.num_top_logprobs is not None:
        num_in_choices = sum(token_limits) * (1 + (len(output.logprob_token_ids) or output.num_top_logprobs))
        if request.echoes_prompt:
            num_in_choices += num_prompt_tokens * (1 + output.num_top_logprobs)
        num_in_choices *= request.sampling.n
    num_in_reports = 0
    if output.num_prompt_logprobs is not None:
        num_reports = 1 if request.conversation else request.sampling.n
        num_in_reports = num_reports * num_prompt_tokens * (1 + output.num_prompt_logprobs)

    num_logprobs = num_in_choices + num_in_reports
    if num_logprobs > MAX_LOGPROBS_PER_REQUEST:
        param, remedy = (
            (names.logprobs, names.max_tokens) if num_in_choices > num_in_reports else ("prompt_logprobs", "it")
        )
        raise RequestError(
            f"{param!r} could come to {num_logprobs} values, and the limit is {MAX_LOGPROBS_PER_REQUEST}. "
            f"Lower {remedy} or {names.n}.",
            param=param,
        )
