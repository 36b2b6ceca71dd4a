"""The bodies of OpenAI's and vLLM's requests, and their conversion to the server's own request types.

To honour a new option, move it from `unsupported` to a field, carry it into `GenerationRequest`, and give
`inference.proto` a field of the same name.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from specfleet_protocol.conversation import ToolPolicy
from specfleet_protocol.limits import MAX_COMPLETIONS, MAX_SALT_LENGTH, MAX_TOP_LOGPROBS
from specfleet_protocol.openai.messages import ConversationFields
from specfleet_protocol.openai.tools import NamedTool, ResponseFormat, StructuredOutputs
from specfleet_protocol.request import (
    DetokenizationRequest,
    FieldNames,
    GenerationRequest,
    OutputOptions,
    PromptInput,
    StreamingOptions,
    TokenizationRequest,
    TruncationSide,
)
from specfleet_protocol.validation.body import Body, InvalidField
from specfleet_protocol.validation.sampling import Priority, SamplingFields, TokenIds
from specfleet_protocol.validation.tool_choice import parse_tool_choice

DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default for /v1/completions. A chat may fill the context.

ToolChoice = Literal["none", "auto", "required"] | NamedTool

_RESPONSE_FORMAT_NAMES = FieldNames(constraint="response_format")
_STRUCTURED_OUTPUTS_NAMES = FieldNames(constraint="structured_outputs")


def parse_completion_request(fields: dict[str, Any]) -> GenerationRequest:
    return CompletionRequest.from_fields(fields).to_request()


def parse_chat_request(fields: dict[str, Any]) -> GenerationRequest:
    return ChatRequest.from_fields(fields).to_request()


def parse_tokenize_request(fields: dict[str, Any]) -> TokenizationRequest:
    body = TokenizeChat.from_fields(fields) if "messages" in fields else TokenizeText.from_fields(fields)
    return TokenizationRequest(
        prompt=body.to_conversation(ToolPolicy("none")) if isinstance(body, TokenizeChat) else body.prompt,
        model=body.model,
        add_special_tokens=body.add_special_tokens,
        return_token_strs=body.return_token_strs,
    )


def parse_detokenize_request(fields: dict[str, Any]) -> DetokenizationRequest:
    body = Detokenize.from_fields(fields)
    return DetokenizationRequest(body.tokens, body.model)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


# The fields that completions and chat have in common.
class GenerationFields(SamplingFields):
    model: str = ""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: TruncationSide = "left"
    priority: Priority = 0
    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    logprob_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar = SamplingFields.unsupported | {"kv_transfer_params": ()}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise InvalidField("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise InvalidField("structured_outputs", "cannot be combined with 'response_format'")
        if self.prompt_logprobs and self.stream:
            raise InvalidField("prompt_logprobs", "cannot be combined with 'stream'")
        if self.logprob_token_ids and self.num_top_logprobs is None:
            raise InvalidField("logprob_token_ids", "needs 'logprobs'")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        """Each endpoint has fields of its own for this."""
        raise NotImplementedError

    def _output_options(self) -> OutputOptions:
        return OutputOptions(
            echo=self.echo,
            num_top_logprobs=self.num_top_logprobs,
            logprob_token_ids=list(dict.fromkeys(self.logprob_token_ids)),
            num_prompt_logprobs=None if self.stream else self.prompt_logprobs,  # vLLM lets a stream ask for 0.
            return_token_ids=self.return_token_ids,
            return_tokens_as_token_ids=self.return_tokens_as_token_ids,
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
        )

    def _build_request(
        self,
        prompts: Sequence[PromptInput],
        *,
        add_special_tokens: bool,
        default_max_tokens: int | None,
    ) -> GenerationRequest:
        output_format = self.structured_outputs or self.response_format
        return GenerationRequest(
            prompts=prompts,
            model=self.model,
            sampling=self.to_sampling_options(),
            constraint=output_format.to_constraint() if output_format else None,
            output=self._output_options(),
            streaming=StreamingOptions(
                enabled=self.stream,
                include_usage=self.stream_options.include_usage,
                continuous_usage=self.stream_options.continuous_usage_stats,
            ),
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
            cache_salt=self.cache_salt,
            default_max_tokens=default_max_tokens,
            explicit_options=self.explicit_options,
            field_names=_STRUCTURED_OUTPUTS_NAMES if self.structured_outputs else _RESPONSE_FORMAT_NAMES,
        )


class CompletionRequest(GenerationFields):
    prompt: list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = True

    unsupported: ClassVar = GenerationFields.unsupported | {
        **dict.fromkeys(["prompt_embeds", "messages", "tools", "max_completion_tokens", "top_logprobs"], ()),
        "documents": ([],),
        "suffix": ("",),
    }

    @field_validator("prompt", mode="plain", json_schema_input_type=str | TokenIds | list[str | TokenIds])
    @classmethod
    def _wrap_single_prompt(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_batch else [prompt]
        if len(prompts) > MAX_COMPLETIONS:
            raise ValueError(f"may hold at most {MAX_COMPLETIONS} prompts")
        if not all(map(_is_text_or_token_ids, prompts)):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _check_num_completions(self) -> Self:
        if len(self.prompt) * self.n > MAX_COMPLETIONS:
            raise InvalidField("n", f"times the number of prompts may be at most {MAX_COMPLETIONS}")
        return self

    @property
    def echoes_prompt(self) -> bool:
        return self.echo

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def _output_options(self) -> OutputOptions:
        """As in vLLM, a prompt that is returned as token ids is not also echoed as text."""
        options = super()._output_options()
        return replace(options, echo=False) if self.return_token_ids else options

    def to_request(self) -> GenerationRequest:
        return self._build_request(
            self.prompt,
            add_special_tokens=self.add_special_tokens,
            default_max_tokens=DEFAULT_COMPLETION_TOKENS,
        )


def _is_text_or_token_ids(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return set(map(type, prompt)) <= {int}
    return isinstance(prompt, str)


class ChatRequest(ConversationFields, GenerationFields):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    return_prompt_text: bool = False

    unsupported: ClassVar = GenerationFields.unsupported | {
        **dict.fromkeys(["audio", "web_search_options", "system", "prompt"], ()),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "include_reasoning": (True,),
        "verbosity": ("medium",),
    }
    advice: ClassVar = {
        **dict.fromkeys(["thinking", "enable_thinking"], "use 'reasoning_effort'"),
        "system": "send a message with that role",
        "prompt": "send it to /v1/completions",
    }

    @field_validator("tool_choice", mode="plain", json_schema_input_type=ToolChoice)
    @classmethod
    def _parse_tool_choice(cls, choice: Any, info: ValidationInfo) -> Any:
        return parse_tool_choice(choice, NamedTool, info)

    @model_validator(mode="after")
    def _check_chat_options(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidField("top_logprobs", "needs 'logprobs' to be true")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _output_options(self) -> OutputOptions:
        options = super()._output_options()
        return replace(options, return_prompt_text=True) if self.return_prompt_text else options

    def to_request(self) -> GenerationRequest:
        return self._build_request(
            [self.to_conversation(self._tool_policy())],
            add_special_tokens=self.add_special_tokens,
            default_max_tokens=None,
        )

    def _tool_policy(self) -> ToolPolicy:
        if isinstance(self.tool_choice, NamedTool):
            return ToolPolicy("required", forced_name=self.tool_choice.function.name, allows_parallel_calls=False)
        return ToolPolicy(self.tool_choice, allows_parallel_calls=self.parallel_tool_calls)


class TokenizeText(Body):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ConversationFields):
    model: str = ""
    return_token_strs: bool = False


class Detokenize(Body):
    model: str = ""
    tokens: TokenIds
