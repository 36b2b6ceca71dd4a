"""Field types for JSON objects and JSON schemas, with the limits that keep a schema cheap to compile."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator
from pydantic_core import to_json

from specfleet_protocol.limits import MAX_REGEX_LENGTH
from specfleet_protocol.validation.json_text import check_num_parts, parse_json_object, parse_partial_object

MAX_SCHEMA_BYTES = 2**17
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_KEYS = 4096
MAX_REFERENCE_DEPTH = 2048  # The depths of a schema's distinct references, added up.


def _parse_if_text(value: Any) -> Any:
    return parse_json_object(value) if isinstance(value, str) else value


def parse_partial_arguments(text: str) -> dict[str, Any]:
    """Reads as much as there is of a call that may have been cut off. Text that begins no object is kept whole."""
    arguments = parse_partial_object(text)
    if arguments is not None:
        return arguments
    return {"arguments": text} if text.strip() else {}


def _parse_earlier_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    check_num_parts(value)
    return parse_partial_arguments(value)


def _check_describes_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("must have the type 'object'")
    return schema


def check_json_size(value: Any) -> Any:
    num_bytes = len(to_json(value))
    if num_bytes > MAX_SCHEMA_BYTES:
        raise ValueError(f"has {num_bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return value


def _check_complexity(schema: dict[str, Any]) -> dict[str, Any]:
    objects = list(_objects_with_depths(schema))
    if sum(len(members) for members, _ in objects) > MAX_SCHEMA_KEYS:
        raise ValueError(f"has more than {MAX_SCHEMA_KEYS} keys")
    for members, _ in objects:
        pattern = members.get("pattern")
        if isinstance(pattern, str) and len(pattern) > MAX_REGEX_LENGTH:
            raise ValueError(f"has a pattern of more than {MAX_REGEX_LENGTH} characters")
    if _reference_depth(objects) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"has references that could lead more than {MAX_REFERENCE_DEPTH} deep")
    return schema


def _objects_with_depths(value: Any, depth: int = 1) -> Iterator[tuple[dict[str, Any], int]]:
    if not isinstance(value, dict | list):
        return
    if depth > MAX_SCHEMA_DEPTH:
        raise ValueError(f"nests objects and arrays more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(value, dict):
        yield value, depth
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        yield from _objects_with_depths(child, depth + 1)


def _reference_depth(objects: list[tuple[dict[str, Any], int]]) -> int:
    """llguidance recurses into each reference once, and a long chain of them would overflow the process's stack."""
    # An inner `$id` changes the base URI, after which equal references may have different targets.
    has_inner_base = any(isinstance(members.get("$id", members.get("id")), str) for members, _ in objects[1:])
    depth_by_target: dict[object, int] = {}
    for members, depth in objects:
        if "$ref" in members:
            target = id(members) if has_inner_base else str(members["$ref"])
            depth_by_target[target] = max(depth_by_target.get(target, 0), depth)
    return sum(depth_by_target.values())


# An object may come as JSON text. Over gRPC it always does, since protobuf's Struct would lose the order of properties.
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_if_text)]
JsonSchema = Annotated[JsonObject, AfterValidator(check_json_size), AfterValidator(_check_complexity)]
ParameterSchema = Annotated[JsonSchema, AfterValidator(_check_describes_an_object)]
# The arguments of a call in the history. Whatever a response held must be taken back, even if it is not valid JSON.
EarlierArguments = Annotated[dict[str, Any], BeforeValidator(_parse_earlier_arguments)]
