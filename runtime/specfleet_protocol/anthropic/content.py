"""The messages of a request and their blocks of content, each of which adds a piece to the conversation."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from specfleet_protocol.conversation import FunctionCall
from specfleet_protocol.history import HistoryBuilder
from specfleet_protocol.openai.messages import TextPart, text_of_part
from specfleet_protocol.validation.body import Body, InvalidField, by_type
from specfleet_protocol.validation.content import join_text_parts
from specfleet_protocol.validation.schemas import EarlierArguments

Role = Literal["system", "user", "assistant"]

MAX_BLOCKS = 1024  # in one message


def readable_text_of_part(part: Any) -> str | None:
    """The text of a block of text, of a document in plain text, or of a tool that a search has found."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name  # The prompt already has every tool's definition.
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            headings = [part.get("title"), part.get("context")]
            return "\n".join([*(heading for heading in headings if isinstance(heading, str)), text])
    return text_of_part(part)


def _join_parts(content: Any) -> Any:
    return join_text_parts(content, readable_text_of_part, text_type="text")


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def add_to(self, history: HistoryBuilder, role: Role) -> None:
        history.add_text(role, self.text)


# Its signature is not checked. Redacted thinking was written by another server, and is passed over.
class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, history: HistoryBuilder, role: Role) -> None:
        history.add_reasoning(self.thinking)


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: EarlierArguments = Field(default_factory=dict)

    def add_to(self, history: HistoryBuilder, role: Role) -> None:
        history.add_call(FunctionCall(self.name, self.input, self.id))


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False

    def add_to(self, history: HistoryBuilder, role: Role) -> None:
        history.add_result(self.tool_use_id, f"Error: {self.content}" if self.is_error else self.content)


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(
        TextBlock,
        ThinkingBlock,
        ToolUseBlock,
        ToolResultBlock,
        reasons=dict.fromkeys(["image", "document"], "only text is supported"),
    ),
]


class InputMessage(Body):
    role: Role
    content: list[ContentBlock] = Field(max_length=MAX_BLOCKS, fail_fast=True)

    unsupported: ClassVar = {"tool_calls": ([],)}
    advice: ClassVar = {"tool_calls": "send each as a block of type 'tool_use'"}

    @field_validator("content", mode="before", json_schema_input_type=str | list[ContentBlock])
    @classmethod
    def _to_blocks(cls, content: Any) -> Any:
        """A string, or a document in plain text, becomes a block of text."""
        parts = [content] if isinstance(content, str) else content
        if not isinstance(parts, list):
            return parts
        texts = map(readable_text_of_part, parts)
        return [
            part if text is None else {"type": "text", "text": text} for part, text in zip(parts, texts, strict=True)
        ]

    @model_validator(mode="after")
    def _check_fits_role(self) -> Self:
        allowed = ThinkingBlock | ToolUseBlock if self.role == "assistant" else ToolResultBlock
        for block in self.content:
            if not isinstance(block, TextBlock | allowed):
                raise InvalidField("content", f"has a block of type {block.type!r}, which is not for this role")
        return self
