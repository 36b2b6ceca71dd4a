"""Finds the names under which a JSON schema gives values, so that the redactor can tell a password's default.

The schema may be invalid, so any key that is not a known keyword is taken for the name of what it holds.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import unquote

from specfleet_protocol.errors import RequestError

VALUE_KEYWORDS = {"default", "const", "enum", "examples", "example"}
MAX_STEPS = 200_000  # This is for a whole request. References can give each of many values each of many names.

_NAMING_KEYWORDS = ("title", "format", "name")
_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# These hold a schema of the same value, or of its items, which has no name of its own.
NAMELESS_KEYWORDS = {
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "additionalProperties", "unevaluatedProperties"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
}

Schema = dict[str, Any]


class _Use(NamedTuple):
    """A schema holds another, or refers to it."""

    user: Schema
    name: str  # It is "" if the two describe the same value.


class SchemaLabels:
    """Subschemas are told apart by identity, since two that are equal may stand under different names."""

    def __init__(self, root: Any, generic_names: Collection[str], num_steps: int = 0) -> None:
        """A property with one of `generic_names`, such as "value", also has the names of the object that holds it.

        `num_steps` is what the request's earlier schemas took.
        """
        self._root = root
        self._generic_names = generic_names
        self._schemas: dict[int, Schema] = {}
        self._uses: dict[int, list[_Use]] = defaultdict(list)
        self.num_steps = num_steps
        self._add(root, _Use({}, ""))
        self._add_references()

    def is_schema(self, members: dict[str, Any]) -> bool:
        """It is false for the object under `properties`, where "default" is a name and no keyword."""
        return id(members) in self._schemas

    def labels_of(self, schema: Schema) -> list[str]:
        """The names of the properties that a subschema describes, the nearest first, and then its titles."""
        names = []
        titles = []
        seen = {id(schema)}
        reached = [schema]
        for current in reached:
            titles += [current[key] for key in _NAMING_KEYWORDS if isinstance(current.get(key), str)]
            for user, name in self._uses[id(current)]:
                self._count_step()
                names.append(name)
                if (not name or name in self._generic_names) and id(user) not in seen:
                    seen.add(id(user))
                    reached.append(user)
        return list(dict.fromkeys(filter(None, [*names, *titles])))

    def _add(self, value: Any, use: _Use) -> None:
        if isinstance(value, list):
            for item in value:
                self._add(item, use)
        if not isinstance(value, dict):
            return

        self._schemas[id(value)] = value
        self._uses[id(value)].append(use)
        for key, member in value.items():
            if key in _MAP_KEYWORDS and isinstance(member, dict):
                for name, subschema in member.items():
                    self._add(subschema, _Use(value, name))
            elif key not in VALUE_KEYWORDS:
                self._add(member, _Use(value, "" if key in NAMELESS_KEYWORDS else key))

    def _add_references(self) -> None:
        targets = {}
        for schema in self._schemas.values():
            for key, prefix in ("$id", ""), ("$anchor", "#"):
                if isinstance(schema.get(key), str):
                    targets[prefix + schema[key]] = schema

        for schema in self._schemas.values():
            reference = schema.get("$ref")
            if isinstance(reference, str):
                target = targets.get(reference) or self._follow_pointer(reference)
                self._uses[id(target)].append(_Use(schema, ""))

    def _follow_pointer(self, reference: str) -> Any:
        """Returns None if it leads nowhere."""
        _, _, pointer = reference.partition("#")
        target = self._root
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
                continue
            try:
                target = target[int(step)]
            except (TypeError, ValueError, IndexError):
                return None
        return target

    def _count_step(self) -> None:
        self.num_steps += 1
        if self.num_steps > MAX_STEPS:
            message = f"The schemas' references take over {MAX_STEPS} steps to follow, so they cannot be redacted."
            raise RequestError(message, code="cannot_redact")
