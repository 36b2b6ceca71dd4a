"""The three ways in which models write the arguments of a tool call."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonSyntax:
    """A JSON object."""

    def render(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class XmlSyntax:
    """Tags around each parameter. A string has no quotes, and any other value is JSON. One parameter is laid out so:

    name_start, its name, name_end, padding, its value, padding, value_end, line_break
    """

    name_start: str
    name_end: str  # No name has its first character.
    value_end: str
    end: str  # It follows the last parameter.
    padding: str = ""
    line_break: str = "\n"

    @property
    def tags(self) -> str:
        return self.name_start + self.name_end + self.value_end + self.end

    def render(self, arguments: dict[str, Any]) -> str:
        text = ""
        for name, value in arguments.items():
            value_text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += f"{self.name_start}{name}{self.name_end}"
            text += f"{self.padding}{value_text}{self.padding}{self.value_end}{self.line_break}"
        return text + self.end


@dataclass(frozen=True)
class GemmaSyntax:
    """Like JSON at every depth, but keys are bare, and a string stands unescaped between two of a special token."""

    quote: str = '<|"|>'

    def render(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return "[" + ",".join(map(self.render, value)) + "]"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.render(member)}" for key, member in value.items()) + "}"
        return json.dumps(value)


ArgumentSyntax = JsonSyntax | XmlSyntax | GemmaSyntax
