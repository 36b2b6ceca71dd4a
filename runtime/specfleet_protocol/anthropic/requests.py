"""The body of a request to /v1/messages, and its conversion to the server's own request types."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from specfleet_protocol.anthropic.content import InputMessage, Text
from specfleet_protocol.conversation import Conversation, ReasoningEffort, ToolDefinition, ToolPolicy
from specfleet_protocol.history import HistoryBuilder
from specfleet_protocol.limits import MAX_MESSAGES, MAX_TOOLS
from specfleet_protocol.openai.messages import TextPart, text_of_part
from specfleet_protocol.openai.requests import ChatRequest
from specfleet_protocol.openai.tools import FunctionName
from specfleet_protocol.request import (
    FieldNames,
    GenerationRequest,
    OutputConstraint,
    StreamingOptions,
    TokenizationRequest,
)
from specfleet_protocol.validation.body import Body, InvalidField, by_type
from specfleet_protocol.validation.sampling import SingleCompletionFields, StopStringList
from specfleet_protocol.validation.schemas import JsonObject, JsonSchema, ParameterSchema

FIELD_NAMES = FieldNames(constraint="output_config.format")


def is_billing_block(part: Any) -> bool:
    """Claude Code begins its system prompt with one. It differs in every request, so no prefix would ever be cached."""
    return (text_of_part(part) or "").startswith("x-anthropic-billing-header:")


def parse_messages_request(fields: dict[str, Any]) -> GenerationRequest:
    body = MessagesRequest.from_fields(fields)
    sampling = body.to_sampling_options()
    explicit_options = body.explicit_options
    if body.stop_sequences:
        sampling = replace(sampling, stop=body.stop_sequences)
        explicit_options |= {"stop"}

    output_format = body.output_config.format or body.output_format
    return GenerationRequest(
        prompts=[body.to_conversation()],
        model=body.model,
        sampling=sampling,
        constraint=OutputConstraint(json_schema=output_format.schema_, strict=False) if output_format else None,
        streaming=StreamingOptions(enabled=body.stream),
        add_special_tokens=False,
        priority=body.priority,
        cache_salt=body.cache_salt,
        clamps_max_tokens=True,
        explicit_options=explicit_options,
        field_names=FIELD_NAMES,
    )


def parse_count_tokens_request(fields: dict[str, Any]) -> TokenizationRequest:
    body = MessagesRequest.from_fields(fields)
    return TokenizationRequest(body.to_conversation(), body.model, add_special_tokens=False, field_names=FIELD_NAMES)


class ClientTool(FunctionName):
    type: Literal["custom"] = "custom"
    description: str = ""
    input_schema: ParameterSchema
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name_matches_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise InvalidField("name", "goes with the type 'tool', which needs it")
        return self

    def to_policy(self) -> ToolPolicy:
        if self.type == "tool":
            return ToolPolicy("required", forced_name=self.name, allows_parallel_calls=False)
        mode = "required" if self.type == "any" else self.type
        return ToolPolicy(mode, allows_parallel_calls=not self.disable_parallel_tool_use)


# Its `budget_tokens` is a target that open models have no way to take. `max_tokens` bounds the thinking too.
class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonSchema = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(SingleCompletionFields):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    stop_sequences: StopStringList = Field(default_factory=list)
    tools: list[Annotated[ClientTool, by_type(ClientTool)]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the beta's name for `output_config.format`.
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    unsupported: ClassVar = ChatRequest.as_unsupported("stream_options") | {
        **dict.fromkeys(["container", "thread", "instructions", "max_output_tokens"], ()),
        "mcp_servers": ([],),
    }
    advice: ClassVar = {
        **dict.fromkeys(["response_format", "structured_outputs"], "use 'output_config.format'"),
        **dict.fromkeys(["reasoning", "reasoning_effort"], "use 'output_config.effort'"),
        **dict.fromkeys(["max_completion_tokens", "max_output_tokens"], "use 'max_tokens'"),
        "parallel_tool_calls": "use 'tool_choice.disable_parallel_tool_use'",
    }

    @field_validator("system", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _drop_billing_block(cls, system: Any) -> Any:
        if not isinstance(system, list):
            return system
        return [part for part in system if not is_billing_block(part)]

    def to_conversation(self) -> Conversation:
        history = HistoryBuilder(param="messages")
        if self.system:
            history.add_text("system", self.system)
        for message in self.messages:
            for block in message.content:
                block.add_to(history, message.role)

        # A last message of the assistant's is the start of the answer, which the model continues.
        messages = history.to_messages()
        is_prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        conversation = Conversation(
            messages=messages,
            tools=[ToolDefinition(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_policy=self.tool_choice.to_policy(),
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._reasoning_effort(),
            continue_final_message=is_prefilled,
        )
        conversation.check(param="messages")
        return conversation

    def _reasoning_effort(self) -> ReasoningEffort | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"
