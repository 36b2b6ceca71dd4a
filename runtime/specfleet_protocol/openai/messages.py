"""The messages of a chat request, and the other fields that its template is given."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specfleet_protocol.conversation import ChatMessage, Conversation, FunctionCall, ReasoningEffort, ToolPolicy
from specfleet_protocol.limits import MAX_CHAT_TEMPLATE_LENGTH, MAX_MESSAGES, MAX_TOOLS
from specfleet_protocol.openai.tools import Tool
from specfleet_protocol.validation.body import Body, InvalidField
from specfleet_protocol.validation.content import join_text_parts
from specfleet_protocol.validation.roles import OPENAI_ROLES, check_role
from specfleet_protocol.validation.schemas import EarlierArguments, JsonObject


class CalledFunction(Body):
    name: str
    arguments: EarlierArguments = Field(default_factory=dict)


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_function_call(self) -> FunctionCall:
        return FunctionCall(self.function.name, self.function.arguments, call_id=self.id)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Annotated[str, AfterValidator(check_role), Field(examples=list(OPENAI_ROLES))]
    content: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # This is another name for `reasoning`.
    refusal: str = ""  # Another server may have given this in place of content.

    # Clients send an assistant's message back as they received it, with these fields empty.
    unsupported: ClassVar = {
        **dict.fromkeys(["function_call", "audio"], ()),
        **dict.fromkeys(["images", "tools"], ([],)),
        **dict.fromkeys(["prefix", "partial"], (False,)),  # DeepSeek, Mistral and Kimi continue such a message.
    }
    advice: ClassVar = dict.fromkeys(["prefix", "partial"], "use 'continue_final_message'")

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return join_text_parts(content, text_of_part, text_type="text")

    @model_validator(mode="after")
    def _check_fits_role(self) -> Self:
        if self.role != "assistant" and self.tool_calls:
            raise InvalidField("tool_calls", "belongs in an assistant's message")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise InvalidField("content", "is required")
        return self

    def to_chat_message(self) -> ChatMessage:
        return ChatMessage(
            role="system" if self.role == "developer" else self.role,
            content=self.content or self.refusal,
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content or "",
            tool_calls=[call.to_function_call() for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


def text_of_part(part: Any) -> str | None:
    """The text of one part of a message's content. The redactor uses this too, so it finds what the server reads."""
    match part:
        case {"type": "text", "text": str(text)} | str(text):
            return text
    return None


# The Responses API has this object, and OpenRouter's clients send it in a chat. The reasoning itself is returned, so a
# `summary` of it is never made.
class ReasoningOptions(Body):
    effort: ReasoningEffort | None = None
    enabled: bool | None = None

    unsupported: ClassVar = {"exclude": (False,), "max_tokens": ()}
    advice: ClassVar = {"max_tokens": "use 'effort'"}

    def to_effort(self) -> ReasoningEffort | None:
        if self.enabled is None:
            return self.effort
        return (self.effort or "medium") if self.enabled else "none"


# The fields that a chat request shares with a request to tokenise a chat.
class ConversationFields(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    documents: list[dict[str, str]] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    chat_template: str | None = Field(None, min_length=1, max_length=MAX_CHAT_TEMPLATE_LENGTH)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # A template writes its own.

    @model_validator(mode="after")
    def _check_conversation(self) -> Self:
        asks_for_new_message = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if asks_for_new_message and self.continue_final_message:
            raise InvalidField("continue_final_message", "cannot be combined with 'add_generation_prompt'")
        return self

    def to_conversation(self, tool_policy: ToolPolicy) -> Conversation:
        conversation = Conversation(
            messages=[message.to_chat_message() for message in self.messages],
            tools=[tool.function.to_definition() for tool in self.tools],
            tool_policy=tool_policy,
            documents=self.documents,
            chat_template=self.chat_template,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort or self.reasoning.to_effort(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        conversation.check(param="messages")
        return conversation
