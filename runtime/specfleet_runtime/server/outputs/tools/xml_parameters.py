"""Works out the types of the parameters of a tool call in XML, for both the parser and the grammar.

In XML a string is written without quotes, so only the function's schema can tell the string "5" from the number 5.
"""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from specfleet_protocol.errors import RequestError

JsonSchema = dict[str, Any]

MAX_ALTERNATIVES = 1024  # This is for one parameter. Unions that stand beside each other multiply.

# This pseudo-keyword marks a branch that has lost something: one of two keywords of the same name, or a reference that
# leads nowhere. Error messages print it as they would a keyword's name.
INEXACT = "merged or referenced schemas"

# These keywords constrain no value.
ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$comment", "$schema", "$id", "$defs", "definitions",
}  # fmt: skip

# Templates write these values as Python does, so models write them in both ways.
_JSON_BY_PYTHON_KEYWORD = {"True": "true", "False": "false", "None": "null"}

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class TypedBranch:
    """One of the alternatives that a schema allows, narrowed to a single JSON type."""

    type: str
    schema: JsonSchema


def typed_branches(schema: Any, root: JsonSchema) -> list[TypedBranch]:
    """Follows references and unions. A keyword beside one of those applies to all of its alternatives."""
    branches: list[TypedBranch] = []
    stack = [schema]
    num_alternatives = 1
    while stack:
        current = stack.pop()
        if not isinstance(current, dict):
            current = {}
        keyword = _combining_keyword(current)
        if keyword is None:
            branches += [TypedBranch(name, current) for name in _allowed_types(current)]
            continue

        members = current[keyword]
        siblings = {key: value for key, value in current.items() if key != keyword}
        if keyword == "$ref":
            members = [_resolve_reference(members, root)]
        elif keyword == "allOf":
            # The first member is merged now, and the others when the result is popped again.
            if len(members) > 1:
                siblings["allOf"] = members[1:]
            members = members[:1]

        num_alternatives += len(members)
        if num_alternatives > MAX_ALTERNATIVES:
            message = f"With this model, a parameter in 'tools' may have at most {MAX_ALTERNATIVES} alternatives."
            raise RequestError(message, param="tools")
        stack += [_merge(siblings, member) for member in reversed(members) if member is not False]
    return branches


def listed_parameters(parameters: JsonSchema) -> dict[str, Any]:
    """Returns the schema of each parameter that a function lists. If it has several sets of them, they are joined."""
    schemas_by_name: dict[str, list[Any]] = {}
    for branch in typed_branches(parameters, parameters):
        properties = branch.schema.get("properties")
        if branch.type == "object" and isinstance(properties, dict):
            for name, schema in properties.items():
                schemas_by_name.setdefault(name, []).append(schema)
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in schemas_by_name.items()}


def unlisted_parameter_schema(parameters: JsonSchema) -> Any:
    """Returns False if a function takes only the parameters that it lists, which is the default if it lists any."""
    schemas = [branch.schema for branch in typed_branches(parameters, parameters)]
    if any("patternProperties" in schema for schema in schemas):
        return True
    declared = [schema["additionalProperties"] for schema in schemas if "additionalProperties" in schema]
    if not declared:
        return not listed_parameters(parameters)
    return next((schema for schema in declared if schema is not False), False)


def enum_values(branch: TypedBranch) -> list[Any] | None:
    """Returns the values of the branch's type that `const` or `enum` lists, or None if it has neither keyword."""
    values = _const_or_enum(branch.schema)
    if values is None:
        return None
    return [value for value in values if _has_type(value, {branch.type})]


def value_to_json(text: str, types: set[str]) -> str:
    """A parameter's text is a string, unless it spells a value of another type that is allowed."""
    json_text = _JSON_BY_PYTHON_KEYWORD.get(text, text)
    if "string" not in types:
        return json_text

    try:
        value = from_json(json_text, allow_inf_nan=False)
    except ValueError:
        value = text
    if not isinstance(value, str) and _has_type(value, types):
        return json_text
    return json.dumps(text, ensure_ascii=False)


def _has_type(value: Any, types: set[str]) -> bool:
    name = _TYPE_NAMES[type(value)]
    return name in types or (name == "integer" and "number" in types)


def _combining_keyword(schema: JsonSchema) -> str | None:
    if isinstance(schema.get("$ref"), str):
        return "$ref"
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(keyword), list) and schema[keyword]:
            return keyword
    return None


def _merge(outer: JsonSchema, inner: Any) -> JsonSchema:
    """Where both have a keyword, its lists or properties are joined. For any other keyword the inner value wins."""
    if not isinstance(inner, dict):
        return outer
    merged = outer | inner
    for key in (outer.keys() & inner.keys()) - ANNOTATIONS:
        if key in ("allOf", "required") and isinstance(outer[key], list) and isinstance(inner[key], list):
            merged[key] = outer[key] + inner[key]
        elif outer[key] != inner[key]:
            merged[INEXACT] = True
            if key == "properties" and isinstance(outer[key], dict) and isinstance(inner[key], dict):
                merged[key] = outer[key] | inner[key]
    return merged


def _resolve_reference(reference: str, root: JsonSchema) -> Any:
    base, *steps = unquote(reference).split("/")
    target: Any = root
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")  # These are JSON Pointer's escapes.
        target = target.get(key) if isinstance(target, dict) else None
    if base != "#" or target is None:
        return {INEXACT: True}
    return target


def _const_or_enum(schema: JsonSchema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _allowed_types(schema: JsonSchema) -> list[str]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    if declared and schema.get("nullable") is True:
        names = [*names, "null"]
    known_names = [name for name in _TYPE_NAMES.values() if name in names]

    values = _const_or_enum(schema)
    if values is None:
        return known_names or list(_TYPE_NAMES.values())
    candidates = known_names or dict.fromkeys(_TYPE_NAMES[type(value)] for value in values)
    return [name for name in candidates if any(_has_type(value, {name}) for value in values)]
