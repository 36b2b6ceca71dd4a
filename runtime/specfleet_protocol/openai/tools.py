"""The parts of a request that constrain its output: tools, response formats and structured outputs."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from specfleet_protocol.conversation import ToolDefinition
from specfleet_protocol.limits import MAX_GRAMMAR_LENGTH, MAX_REGEX_LENGTH
from specfleet_protocol.request import OutputConstraint
from specfleet_protocol.validation.body import Body, InvalidField
from specfleet_protocol.validation.schemas import JsonSchema, ParameterSchema, check_json_size

ANY_OBJECT = {"type": "object"}


class FunctionName(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")


class Function(FunctionName):
    description: str = ""
    parameters: ParameterSchema = Field({"type": "object", "properties": {}})
    strict: bool = False

    unsupported: ClassVar = {"input_schema": ()}
    advice: ClassVar = {"input_schema": "use 'parameters'"}

    def to_definition(self) -> ToolDefinition:
        return ToolDefinition(self.name, self.description, self.parameters, strict=self.strict)


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    unsupported: ClassVar = {"parameters": (), "strict": (False,)}
    advice: ClassVar = dict.fromkeys(unsupported, "put it inside 'function'")


# A `tool_choice` that forces a call of one function.
class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class NamedSchema(Body):
    schema_: JsonSchema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    unsupported: ClassVar = {"schema": (), "strict": (False,)}
    advice: ClassVar = dict.fromkeys(unsupported, "put it inside 'json_schema', with the type 'json_schema'")

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidField("json_schema", "goes with the type 'json_schema', which needs it")
        return self

    def to_constraint(self) -> OutputConstraint | None:
        if self.json_schema:
            return OutputConstraint(json_schema=self.json_schema.schema_, strict=self.json_schema.strict)
        if self.type == "json_object":
            return OutputConstraint(json_schema=ANY_OBJECT)
        return None


class StructuredOutputs(Body):
    """vLLM's."""

    json_: JsonSchema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = Field(None, max_length=MAX_REGEX_LENGTH)
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(check_json_size)] | None = None
    grammar: str | None = Field(None, min_length=1, max_length=MAX_GRAMMAR_LENGTH)

    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    @model_validator(mode="after")
    def _check_has_one_form(self) -> Self:
        forms = [self.json_, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(form is not None for form in forms) != 1:
            raise ValueError("must have exactly one of 'json', 'json_object', 'regex', 'choice' and 'grammar'")
        return self

    def to_constraint(self) -> OutputConstraint:
        """This extension has no `strict` field, and is always strict."""
        schema = ANY_OBJECT if self.json_object else self.json_
        return OutputConstraint(
            json_schema=schema, regex=self.regex, choices=self.choice, grammar=self.grammar, keeps_leading_space=True
        )
