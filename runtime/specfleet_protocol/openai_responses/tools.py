"""A request's tools and its format of output. The model is offered each tool as a function."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from specfleet_protocol.conversation import ToolDefinition
from specfleet_protocol.limits import MAX_TOOLS
from specfleet_protocol.openai.tools import ANY_OBJECT, Function, FunctionName
from specfleet_protocol.request import OutputConstraint
from specfleet_protocol.validation.body import Body, InvalidField, by_type
from specfleet_protocol.validation.schemas import JsonSchema

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class OfferedTool(NamedTuple):
    """A function that the model is offered, and how a call of it is reported to the client."""

    definition: ToolDefinition
    name: str
    namespace: str = ""
    is_custom: bool = False


class FunctionTool(Function):
    type: Literal["function"] = "function"

    def offer(self, namespace: str = "") -> Iterator[OfferedTool]:
        name = qualified_name(namespace, self.name)
        yield OfferedTool(ToolDefinition(name, self.description, self.parameters, self.strict), self.name, namespace)


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


# It takes free text. Its grammar is shown to the model, and is not enforced.
class CustomTool(FunctionName):
    type: Literal["custom"]
    description: str = ""
    format: CustomFormat = CustomFormat()

    def offer(self, namespace: str = "") -> Iterator[OfferedTool]:
        text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format.definition:
            text["description"] += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        definition = ToolDefinition(qualified_name(namespace, self.name), self.description, parameters)
        yield OfferedTool(definition, self.name, namespace, is_custom=True)


class NamespaceTool(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(FunctionTool, CustomTool)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )

    def offer(self) -> Iterator[OfferedTool]:
        for tool in self.tools:
            yield from tool.offer(namespace=self.name)


# Coding agents list these on every request, in case the server runs them. The model is not offered them.
class OptionalHostedTool(Body):
    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "image_generation",
        "tool_search",
    ]

    def offer(self) -> Iterator[OfferedTool]:
        yield from ()


ResponsesTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | OptionalHostedTool,
    by_type(FunctionTool, CustomTool, NamespaceTool, OptionalHostedTool),
]


class ChosenTool(Body):
    type: Literal["function", "custom"]  # It comes first, so that a choice of another type is refused for that.
    name: str
    namespace: str = ""


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise InvalidField("schema", "goes with the type 'json_schema', which needs it")
        return self

    def to_constraint(self) -> OutputConstraint | None:
        if self.type == "text":
            return None
        return OutputConstraint(json_schema=ANY_OBJECT if self.schema_ is None else self.schema_, strict=self.strict)


class TextOptions(Body):
    format: TextFormat = TextFormat()

    unsupported: ClassVar = {"verbosity": ("medium",)}
