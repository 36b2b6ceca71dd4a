"""Turns the arguments of one tool call into JSON text as they arrive. The grammar keeps them well formed."""

import json
import re
from typing import Protocol

from specfleet_runtime.server.outputs.stop_checker import StopChecker
from specfleet_runtime.server.outputs.tools.syntax import XmlSyntax
from specfleet_runtime.server.outputs.tools.xml_parameters import (
    JsonSchema,
    listed_parameters,
    typed_branches,
    unlisted_parameter_schema,
    value_to_json,
)

_MAX_KEYWORD_CHARS = len("false")  # No boolean or null is longer.
_FIRST_CHARACTERS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}


class ArgumentsParser(Protocol):
    remainder: str | None  # It is None until the arguments have ended, and then holds the text that followed them.

    def push(self, new_text: str) -> str:
        """Takes the next text, and returns more of the JSON."""


def escape_for_json(text: str) -> str:
    """Writes part of a string, without the quotes around it."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class JsonArgumentsParser:
    """Passes a JSON object on unchanged, and finds its end."""

    def __init__(self) -> None:
        self.remainder: str | None = None
        self._depth = 0
        self._in_string = False
        self._after_backslash = False

    def push(self, new_text: str) -> str:
        for index, character in enumerate(new_text):
            if self._consume(character):
                self.remainder = new_text[index + 1 :]
                return new_text[: index + 1]
        return new_text

    def _consume(self, character: str) -> bool:
        """Returns whether the character closes the outermost object."""
        if self._after_backslash:
            self._after_backslash = False
        elif self._in_string:
            self._after_backslash = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        elif character == "{":
            self._depth += 1
        elif character == "}":
            self._depth -= 1
            return self._depth == 0
        return False


class XmlArgumentsParser:
    """Reads parameters such as `<parameter=NAME>VALUE</parameter>`, and writes them as a JSON object."""

    def __init__(self, parameters: JsonSchema, syntax: XmlSyntax) -> None:
        self.remainder: str | None = None
        self._parameters = parameters
        self._listed_schemas = listed_parameters(parameters)
        self._unlisted_schema = unlisted_parameter_schema(parameters)
        self._syntax = syntax
        name_tag = f"{re.escape(syntax.name_start)}(?P<name>.*?){re.escape(syntax.name_end)}"
        self._next_tag = re.compile(f"{name_tag}|{re.escape(syntax.end)}", re.DOTALL)
        self._value_parser: _XmlValueParser | None = None
        self._is_first_parameter = True
        self._held_text = ""

    def push(self, new_text: str) -> str:
        json_text = ""
        while new_text:
            if self._value_parser:
                json_text += self._value_parser.push(new_text)
                if self._value_parser.remainder is None:
                    break
                new_text = self._value_parser.remainder
                self._value_parser = None

            self._held_text += new_text
            tag = self._next_tag.search(self._held_text)
            if not tag:
                break
            new_text = self._held_text[tag.end() :]
            self._held_text = ""

            if tag["name"] is None:
                self.remainder = new_text
                return json_text + ("{}" if self._is_first_parameter else "}")
            json_text += self._begin_parameter(tag["name"])
        return json_text

    def _begin_parameter(self, name: str) -> str:
        schema = self._listed_schemas.get(name, self._unlisted_schema)
        types = {branch.type for branch in typed_branches(schema, self._parameters)}
        self._value_parser = _XmlValueParser(types or {"string"}, self._syntax)

        separator = "{" if self._is_first_parameter else ", "
        self._is_first_parameter = False
        return f"{separator}{json.dumps(name, ensure_ascii=False)}: "


class _XmlValueParser:
    """Holds one value back until its type is certain, and streams it from then on."""

    def __init__(self, types: set[str], syntax: XmlSyntax) -> None:
        self.remainder: str | None = None
        self._types = types
        self._padding_to_strip = syntax.padding
        closing_tag = syntax.value_end + syntax.line_break
        self._end_checker = StopChecker([syntax.padding + closing_tag, closing_tag])
        self._held_text = ""
        self._is_streaming = False

    def push(self, new_text: str) -> str:
        text = self._end_checker.push(new_text)
        if text:
            text = text.removeprefix(self._padding_to_strip)
            self._padding_to_strip = ""
        has_ended = bool(self._end_checker.matched)
        if has_ended:
            self.remainder = self._end_checker.text_after_match

        quote = '"' if "string" in self._types else ""
        closing_quote = quote if has_ended else ""
        if self._is_streaming:
            return self._escape(text) + closing_quote

        self._held_text += text
        if self._is_type_certain():
            self._is_streaming = True
            return quote + self._escape(self._held_text) + closing_quote
        return value_to_json(self._held_text, self._types) if has_ended else ""

    def _is_type_certain(self) -> bool:
        """Whether, however it goes on, the held text is a string or is already JSON."""
        if len(self._held_text) <= _MAX_KEYWORD_CHARS:
            return False
        if "string" not in self._types:
            return True
        first_character = self._held_text[0]
        return not any(first_character in _FIRST_CHARACTERS.get(name, "") for name in self._types)

    def _escape(self, text: str) -> str:
        return escape_for_json(text) if "string" in self._types else text
