"""Rewrites a tool's parameters for a chat template that describes them in words of its own, as gpt-oss's does.

Such a template follows no reference, so it would show a nested pydantic model as `any`, and a recursive one as taking
no arguments. Only the prompt has the rewritten schema. The grammar enforces the client's own.
"""

import json
from collections import Counter
from typing import Any

from specfleet_runtime.server.outputs.tools.xml_parameters import JsonSchema

# Past these limits a reference stays as it is, so that a small schema cannot make a huge prompt.
MAX_COPIES = 4  # of one definition
MAX_DEPTH = 16

_DEFINITION_KEYWORDS = ("$defs", "definitions")


def plain_parameters(parameters: JsonSchema) -> JsonSchema:
    plain = _Simplifier(parameters).simplify(parameters, references=(), depth=0)
    return plain | {"properties": plain.get("properties", {})}  # Some templates fail without this keyword.


class _Simplifier:
    def __init__(self, root: JsonSchema) -> None:
        self._definitions: dict[str, JsonSchema] = {}  # by reference
        for keyword in _DEFINITION_KEYWORDS:
            definitions = root.get(keyword)
            for name, schema in definitions.items() if isinstance(definitions, dict) else ():
                if isinstance(schema, dict):
                    self._definitions[f"#/{keyword}/{name}"] = schema
        self._num_copies: Counter[str] = Counter()

    def simplify(self, schema: Any, references: tuple[str, ...], depth: int) -> Any:
        """`references` are those that have led to this schema."""
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return schema

        match schema:
            case {"$ref": str(reference), **siblings} if self._may_copy(reference) and reference not in references:
                self._num_copies[reference] += 1
                return self.simplify(self._definitions[reference] | siblings, (*references, reference), depth + 1)
            case {"anyOf": [dict(branch), {"type": "null"}], **siblings}:
                return self.simplify(branch | siblings | {"nullable": True}, references, depth + 1)
            case {"type": [str(type_name), "null"]}:  # Hermes's template recurses for ever on this form.
                schema = schema | {"type": type_name, "nullable": True}

        plain = dict(schema)
        if isinstance(schema.get("properties"), dict):
            members = schema["properties"].items()
            plain["properties"] = {name: self.simplify(member, references, depth + 1) for name, member in members}
        if "items" in schema:
            plain["items"] = self.simplify(schema["items"], references, depth + 1)
        if isinstance(schema.get("oneOf"), list):
            plain["oneOf"] = [self.simplify(branch, references, depth + 1) for branch in schema["oneOf"]]
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            plain["default"] = json.dumps(schema["default"])  # gpt-oss's template adds such a default to a string.
        return plain

    def _may_copy(self, reference: str) -> bool:
        return reference in self._definitions and self._num_copies[reference] < MAX_COPIES
