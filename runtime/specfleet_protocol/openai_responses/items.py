"""The items of a request's `input`, each of which adds a piece to the conversation."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from specfleet_protocol.conversation import FunctionCall
from specfleet_protocol.history import HistoryBuilder
from specfleet_protocol.limits import MAX_TOOLS
from specfleet_protocol.openai_responses.tools import CUSTOM_INPUT, ResponsesTool, qualified_name
from specfleet_protocol.validation.body import Body, by_type, classes_by_type
from specfleet_protocol.validation.content import join_text_parts
from specfleet_protocol.validation.schemas import EarlierArguments

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
NO_STORED_STATE = "no conversation is stored here. Send all of it in 'input', and set 'store' to false"
TEXT_PART_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class InputText(Body):
    type: Literal["input_text", "output_text"]
    text: str


def text_of_part(part: Any) -> str | None:
    """The redactor uses this too, so it finds what the server reads."""
    match part:
        case {"type": part_type, "text": str(text)} if part_type in TEXT_PART_TYPES:
            return text
    return None


def readable_text_of_part(part: Any) -> str | None:
    """A history that began on another server may also hold a refusal."""
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
    return text_of_part(part)


def _join_parts(content: Any) -> Any:
    return join_text_parts(content, readable_text_of_part, text_type="input_text")


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[InputText])]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    unsupported: ClassVar = {"tool_calls": ([],)}
    advice: ClassVar = {"tool_calls": "send each as an item of type 'function_call'"}

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_text("system" if self.role == "developer" else self.role, self.content)


# Its `encrypted_content` was written by another server, for another model, and is passed over.
class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_reasoning(self.content or self.summary)


# Vercel's provider sends one in place of each earlier item. A turn is whole without its reasoning, as in a chat, so
# only a reference to that can be passed over.
class ItemReference(Body):
    type: Literal["item_reference"]
    id: str

    @model_validator(mode="after")
    def _check_is_reasoning(self) -> Self:
        if not self.id.startswith(f"{ID_PREFIXES['reasoning']}_"):
            raise ValueError(f"refers to an earlier item, but {NO_STORED_STATE}")
        return self

    def add_to(self, history: HistoryBuilder) -> None:
        pass


class FunctionCallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: EarlierArguments = Field(default_factory=dict)

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_call(FunctionCall(qualified_name(self.namespace, self.name), self.arguments, self.call_id))


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def add_to(self, history: HistoryBuilder) -> None:
        name = qualified_name(self.namespace, self.name)
        history.add_call(FunctionCall(name, {CUSTOM_INPUT: self.input}, self.call_id))


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text

    def add_to(self, history: HistoryBuilder) -> None:
        history.add_result(self.call_id, self.output)


# Codex lists its tools in these for some models. They are offered with the request's own.
class AdditionalToolsItem(Body):
    type: Literal["additional_tools"]
    tools: list[ResponsesTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def add_to(self, history: HistoryBuilder) -> None:
        pass


# A fallback may have run a search that the request listed. What it found is in the text that follows.
class WebSearchItem(Body):
    type: Literal["web_search_call"]

    def add_to(self, history: HistoryBuilder) -> None:
        pass


_Item = (
    MessageItem
    | ReasoningItem
    | ItemReference
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | AdditionalToolsItem
    | WebSearchItem
)
InputItem = Annotated[_Item, by_type(*get_args(_Item))]
ITEM_TYPES = tuple(classes_by_type(*get_args(_Item)))
