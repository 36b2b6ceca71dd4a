"""The body of a request to /v1/responses, and its conversion to the server's own request types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from specfleet_protocol.conversation import Conversation, ToolPolicy
from specfleet_protocol.history import HistoryBuilder
from specfleet_protocol.limits import MAX_MESSAGES, MAX_TOOLS, MAX_TOP_LOGPROBS
from specfleet_protocol.openai.messages import ReasoningOptions
from specfleet_protocol.openai.requests import ChatRequest
from specfleet_protocol.openai_responses.items import NO_STORED_STATE, AdditionalToolsItem, InputItem
from specfleet_protocol.openai_responses.tools import (
    ChosenTool,
    OfferedTool,
    ResponsesTool,
    TextOptions,
    qualified_name,
)
from specfleet_protocol.request import (
    FieldNames,
    GenerationRequest,
    OutputOptions,
    StreamingOptions,
    TokenizationRequest,
)
from specfleet_protocol.validation.body import InvalidField
from specfleet_protocol.validation.sampling import SingleCompletionFields
from specfleet_protocol.validation.schemas import JsonObject
from specfleet_protocol.validation.tool_choice import parse_tool_choice

MAX_ITEMS = 4 * MAX_MESSAGES  # A turn's reasoning, text and calls are an item each.
INCLUDE_LOGPROBS = "message.output_text.logprobs"
FIELD_NAMES = FieldNames(
    messages="input", constraint="text.format", max_tokens="max_output_tokens", logprobs="top_logprobs"
)
# A response repeats these fields of its request, or gives these defaults.
ECHOED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "user"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}

ResponsesToolChoice = Literal["none", "auto", "required"] | ChosenTool


@dataclass(frozen=True)
class ResponsesGeneration(GenerationRequest):
    """The server sees a `GenerationRequest`, and only the encoder reads the rest."""

    tools: Mapping[str, OfferedTool] = field(default_factory=dict)  # by the name that the model calls
    echoed_fields: Mapping[str, Any] = field(default_factory=dict)


def parse_responses_request(fields: dict[str, Any]) -> ResponsesGeneration:
    body = ResponsesRequest.from_fields(fields)
    wants_logprobs = INCLUDE_LOGPROBS in body.include or body.top_logprobs > 0
    return ResponsesGeneration(
        prompts=[body.to_conversation()],
        model=body.model,
        sampling=body.to_sampling_options(),
        constraint=body.text.format.to_constraint(),
        output=OutputOptions(num_top_logprobs=body.top_logprobs if wants_logprobs else None, repeats_logprobs=True),
        streaming=StreamingOptions(enabled=body.stream),
        add_special_tokens=False,
        priority=body.priority,
        cache_salt=body.cache_salt,
        clamps_max_tokens=True,
        explicit_options=body.explicit_options,
        field_names=FIELD_NAMES,
        tools={tool.definition.name: tool for tool in body.offered_tools},
        echoed_fields={
            name: default if fields.get(name) is None else fields[name] for name, default in ECHOED_FIELDS.items()
        },
    )


def parse_input_tokens_request(fields: dict[str, Any]) -> TokenizationRequest:
    body = ResponsesRequest.from_fields(fields)
    return TokenizationRequest(body.to_conversation(), body.model, add_special_tokens=False, field_names=FIELD_NAMES)


class ResponsesRequest(SingleCompletionFields):
    input: list[InputItem] = Field(default_factory=list, max_length=MAX_ITEMS, fail_fast=True)
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    unsupported: ClassVar = ChatRequest.as_unsupported("stream_options") | {
        **dict.fromkeys(["previous_response_id", "conversation"], ("",)),
        "background": (False,),
    }
    advice: ClassVar = {
        **dict.fromkeys(["previous_response_id", "conversation"], NO_STORED_STATE),
        "messages": "send them in 'input'",
        **dict.fromkeys(["response_format", "structured_outputs"], "use 'text.format'"),
        "max_completion_tokens": "use 'max_output_tokens'",
        "system": "use 'instructions'",
        "reasoning_effort": "use 'reasoning.effort'",
    }

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _wrap_text(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("tool_choice", mode="plain", json_schema_input_type=ResponsesToolChoice)
    @classmethod
    def _parse_tool_choice(cls, choice: Any, info: ValidationInfo) -> Any:
        return parse_tool_choice(choice, ChosenTool, info)

    @model_validator(mode="after")
    def _check_has_input(self) -> Self:
        if not self.input and not self.instructions:
            raise InvalidField("input", "is required")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens or self.max_tokens

    @cached_property
    def offered_tools(self) -> list[OfferedTool]:
        """A tool that an item of the input defines takes the place of any earlier one of its name."""
        items = [item for item in self.input if isinstance(item, AdditionalToolsItem)]
        added = {offered.definition.name: offered for item in items for tool in item.tools for offered in tool.offer()}
        listed = [offered for tool in self.tools for offered in tool.offer() if offered.definition.name not in added]
        return [*listed, *added.values()]

    def to_conversation(self) -> Conversation:
        history = HistoryBuilder(param="input")
        if self.instructions:
            history.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(history)

        conversation = Conversation(
            messages=history.to_messages(),
            tools=[tool.definition for tool in self.offered_tools],
            tool_policy=self._tool_policy(),
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.to_effort(),
        )
        conversation.check(param="input")
        return conversation

    def _tool_policy(self) -> ToolPolicy:
        if isinstance(self.tool_choice, ChosenTool):
            name = qualified_name(self.tool_choice.namespace, self.tool_choice.name)
            return ToolPolicy("required", forced_name=name, allows_parallel_calls=False)
        return ToolPolicy(self.tool_choice, allows_parallel_calls=self.parallel_tool_calls)
