"""Works out what a schema allows, as a graph.

A `SchemaValue` is a place in the JSON, such as one property's value. Its shapes are the kinds of JSON that may stand
there. An array's or an object's shape refers to further values, so a recursive schema makes a cycle.

Subschemas that apply to one value, as under `allOf`, are merged here. They are the parts of an `Alternative`. An object
that lists properties is closed to other keys unless the schema leaves it open. That is decided only after the merge, so
the object keeps the properties of all its parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from specfleet_protocol.errors import quoted
from specfleet_runtime.server.structured_output.json_schema.document import (
    Alternative,
    SchemaDocument,
    SchemaError,
    SchemaPath,
    Subschema,
    pointer,
    types_of,
)
from specfleet_runtime.server.structured_output.json_schema.scalars import (
    MAX_REACHABLE_COUNT,
    ScalarShape,
    ScalarSolver,
    constrained_expression,
    literal_terminal,
    search_terminal,
)
from specfleet_runtime.server.structured_output.unordered_members import CountRange

MAX_CONTAINERS = 2048  # llguidance compiles a chain of them by recursion, and the stack is sized for this many.
MAX_OVERLAPPING_PATTERNS = 3  # With more, a key may match only one of an object's patterns.
# A key that is compared with names or patterns has only one spelling, or an escape could disguise it.
CANONICAL_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
UNESCAPED_KEY = r'/[^"\\\x00-\x1f]*/'


@dataclass(eq=False)
class SchemaValue:
    location: SchemaPath
    shapes: dict["Shape", Alternative] = field(default_factory=dict)  # Each maps to the alternative it came from.
    is_forbidden: bool = False  # It is known at once to have no shapes, as under the schema `false`.
    is_satisfiable: bool = False  # Some JSON of finite size has one of the shapes.


@dataclass(eq=False)
class ArrayShape:
    prefix: list[SchemaValue]
    rest: SchemaValue
    count: CountRange

    def item(self, index: int) -> SchemaValue:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def required_values(self) -> list[SchemaValue]:
        num_distinct_values = len(self.prefix) + 1  # All the items after the prefix share one value.
        return [self.item(index) for index in range(min(self.count.min_count, num_distinct_values))]

    def can_be_satisfied(self) -> bool:
        if not self.count.has_room_for(self.count.min_count):
            return False
        return all(value.is_satisfiable for value in self.required_values())


@dataclass(frozen=True)
class KeyPattern:
    """The keys that are none of an object's listed names, and match just some of its patterns."""

    other_than: list[str]
    conditions: list[str]  # These are Lark terminals that the key's text matches.

    def json_terminal(self) -> str:
        spelling = UNESCAPED_KEY if self.conditions else CANONICAL_KEY
        quote = r'"\""'
        terminal = f"({quote} ({' & '.join([spelling, *self.conditions])}) {quote})"
        if not self.other_than:
            return terminal
        any_name = " | ".join(literal_terminal(name) for name in self.other_than)
        return f"{terminal} & ~({any_name})"


class UnlistedMember(NamedTuple):
    """The members of an object whose keys the schema describes but does not name."""

    key: ScalarShape | KeyPattern
    value: SchemaValue


@dataclass(eq=False)
class ObjectShape:
    properties: dict[str, SchemaValue]
    required: set[str]
    count: CountRange
    unlisted: list[UnlistedMember]
    forbids_other_keys: bool  # The schema itself forbids them, as opposed to this compiler closing the object.

    def required_values(self) -> list[SchemaValue]:
        return [value for name, value in self.properties.items() if name in self.required]

    def can_be_satisfied(self) -> bool:
        if not self.count.has_room_for(max(self.count.min_count, len(self.required))):
            return False

        num_possible_properties = sum(value.is_satisfiable for value in self.properties.values())
        allows_unlisted = any(member.value.is_satisfiable for member in self.unlisted)
        if num_possible_properties < self.count.min_count and not allows_unlisted:
            return False
        return all(value.is_satisfiable for value in self.required_values())


Shape = ScalarShape | ArrayShape | ObjectShape


def can_be_satisfied(shape: Shape) -> bool:
    return isinstance(shape, ScalarShape) or shape.can_be_satisfied()


class ValueGraph:
    """The values that can be reached from `start`. It is complete once constructed, and its root is satisfiable.

    Each call of `spend_steps` charges an estimate of the work nearby to the document's budget.
    """

    def __init__(self, document: SchemaDocument, start: Subschema) -> None:
        self.document = document
        self.scalars = ScalarSolver(document)
        self.values: dict[tuple[Alternative, ...], SchemaValue] = {}
        self._pending: list[tuple[SchemaValue, list[Alternative]]] = []  # These values have no shapes yet.
        self._num_containers = 0

        self._any_value = self._value([])
        self.root = self._value([start])
        self._add_pending_shapes()

        self._mark_satisfiable()
        while not self.root.is_satisfiable:
            self._relax_unsatisfiable()

    def _add_pending_shapes(self) -> None:
        """The items of an array and the members of an object are further values, which become pending in turn."""
        while self._pending:
            value, alternatives = self._pending.pop()
            for alternative in self._enforceable(alternatives):
                for shape in self._shapes(alternative):
                    value.shapes[shape] = alternative

    def _value(self, subschemas: list[Subschema]) -> SchemaValue:
        """The value that meets all of the subschemas. It gets its shapes later, so that a schema may be recursive."""
        self.document.spend_steps()
        alternatives = self.document.alternatives(subschemas)
        location = subschemas[0].location if subschemas else ()
        if not alternatives:
            return SchemaValue(location, is_forbidden=True)
        key = tuple(alternatives)
        if key not in self.values:
            self.values[key] = SchemaValue(location)
            self._pending.append((self.values[key], alternatives))
        return self.values[key]

    def _enforceable(self, alternatives: list[Alternative]) -> list[Alternative]:
        """pydantic's Decimal is a number, or a string with a look-ahead pattern. A strict schema keeps the number."""
        allows_number = any(types_of(alternative) == {"number", "integer"} for alternative in alternatives)
        if self.document.strict and allows_number:
            return [alternative for alternative in alternatives if not self._is_string_with_bad_pattern(alternative)]
        return alternatives

    def _is_string_with_bad_pattern(self, alternative: Alternative) -> bool:
        patterns = [{"pattern": part.keywords["pattern"]} for part in _parts_with(alternative, "pattern")]
        if types_of(alternative) != {"string"} or not patterns:
            return False
        return bool(self.scalars.compile_error(constrained_expression("string", patterns)))

    def _shapes(self, alternative: Alternative) -> Iterator[Shape]:
        self.document.spend_steps(1 + len(alternative) / 2)
        yield from self.scalars.shapes_of(alternative)
        if _parts_with(alternative, "enum"):
            return  # The document has rewritten any enum that lists an array or an object.

        types = types_of(alternative)
        if "array" in types:
            yield self._array_shape(alternative)
        if "object" in types:
            yield self._object_shape(alternative)

        if types & {"array", "object"}:
            self._num_containers += 1
        if self._num_containers > MAX_CONTAINERS:
            raise SchemaError(f"it describes more than {MAX_CONTAINERS} different objects and arrays.")

    def _array_shape(self, alternative: Alternative) -> ArrayShape:
        prefix_length = max((len(part.keywords.get("prefixItems", ())) for part in alternative), default=0)
        return ArrayShape(
            prefix=[self._item_value(alternative, index) for index in range(prefix_length)],
            rest=self._item_value(alternative, prefix_length),
            count=self._count_range(alternative, "minItems", "maxItems"),
        )

    def _item_value(self, alternative: Alternative, index: int) -> SchemaValue:
        subschemas = []
        for part in alternative:
            if index < len(part.keywords.get("prefixItems", ())):
                subschemas.append(self.document.child(part, "prefixItems", index))
            elif "items" in part.keywords:
                subschemas.append(self.document.child(part, "items"))
        return self._value(subschemas)

    def _count_range(self, alternative: Alternative, min_keyword: str, max_keyword: str) -> CountRange:
        """The tightest bounds of all the parts. A maximum that no completion could reach counts as none."""
        min_count = 0
        max_count = MAX_REACHABLE_COUNT
        for part in alternative:
            part_min_count = part.keywords.get(min_keyword, 0)
            if part_min_count >= MAX_REACHABLE_COUNT:
                self.document.skip_keyword(part.location, min_keyword, "is too large")
            else:
                min_count = max(min_count, part_min_count)
            max_count = min(max_count, part.keywords.get(max_keyword, max_count))
        return CountRange(min_count, max_count if max_count < MAX_REACHABLE_COUNT else None)

    def _object_shape(self, alternative: Alternative) -> ObjectShape:
        listed = [name for part in alternative for name in part.keywords.get("properties", ())]
        required = [name for part in alternative for name in part.keywords.get("required", ())]
        count = self._count_range(alternative, "minProperties", "maxProperties")
        patterns = self._key_patterns(alternative)
        allowed_keys = self._allowed_keys(alternative)

        # A map whose keys are enumerated is treated as if it listed them, so that each may come only once.
        enumerated = [] if listed else _enumerated_names(allowed_keys) or []
        names = list(dict.fromkeys(listed + required + enumerated))
        properties = {name: self._property_value(alternative, name, patterns, allowed_keys) for name in names}

        additional_schemas = [
            part.keywords["additionalProperties"] for part in _parts_with(alternative, "additionalProperties")
        ]
        needs_other_keys = count.min_count > len(names) or any(part.may_hide_properties for part in alternative)
        is_closed = bool(listed or patterns) and not needs_other_keys and not additional_schemas
        return ObjectShape(
            properties=properties,
            required=set(required),
            count=count,
            unlisted=self._unlisted_members(alternative, names, patterns, allowed_keys, is_closed=is_closed),
            forbids_other_keys=not patterns and any(schema is False for schema in additional_schemas),
        )

    def _key_patterns(self, alternative: Alternative) -> list[str]:
        """The patterns of `patternProperties`. One that does not compile is removed from its part."""
        patterns = []
        for part in alternative:
            for pattern in list(part.keywords.get("patternProperties", ())):
                compile_error = self.scalars.compile_error(search_terminal(pattern))
                if compile_error:
                    reason = f"has {quoted(pattern)}, which {compile_error}"
                    self.document.skip_keyword(part.location, "patternProperties", reason)
                    _remove_key_pattern(part, pattern)
                else:
                    patterns.append(pattern)
        return list(dict.fromkeys(patterns))

    def _allowed_keys(self, alternative: Alternative) -> list[ScalarShape] | None:
        """The strings that `propertyNames` allows. None stands for all."""
        subschemas = [self.document.child(part, "propertyNames") for part in _parts_with(alternative, "propertyNames")]
        keys = []
        for key_alternative in self.document.alternatives(subschemas):
            keys += [shape for shape in self.scalars.shapes_of(key_alternative) if shape.kind == "string"]

        allows_any_string = any(key.literals is None and not key.constraints for key in keys)
        return None if allows_any_string else keys

    def _property_value(
        self, alternative: Alternative, name: str, patterns: list[str], allowed_keys: list[ScalarShape] | None
    ) -> SchemaValue:
        self.document.spend_steps(len(alternative) / 8)
        is_allowed = allowed_keys is None or any(self.scalars.allows(key, name) for key in allowed_keys)
        if not is_allowed:
            return SchemaValue(alternative[0].location, is_forbidden=True)

        matched_patterns = [pattern for pattern in patterns if self.scalars.matches(search_terminal(pattern), name)]
        return self._member_value(alternative, name=name, matched_patterns=matched_patterns)

    def _member_value(
        self, alternative: Alternative, *, name: str | None = None, matched_patterns: Sequence[str] = ()
    ) -> SchemaValue:
        """The value of a key that matches these patterns. `name` is None for a key that no part lists."""
        subschemas = []
        for part in alternative:
            own_patterns = part.keywords.get("patternProperties", ())
            applied = [
                self.document.child(part, "patternProperties", pattern)
                for pattern in matched_patterns
                if pattern in own_patterns
            ]
            if name is not None and name in part.keywords.get("properties", ()):
                applied.append(self.document.child(part, "properties", name))
            if not applied and "additionalProperties" in part.keywords:
                applied.append(self.document.child(part, "additionalProperties"))
            subschemas += applied
        return self._value(subschemas)

    def _unlisted_members(
        self,
        alternative: Alternative,
        names: list[str],
        patterns: list[str],
        allowed_keys: list[ScalarShape] | None,
        *,
        is_closed: bool,
    ) -> list[UnlistedMember]:
        enumerated = _enumerated_names(allowed_keys)
        if enumerated is not None and set(enumerated) <= set(names):
            return []

        is_plain_map = not names and not patterns
        if is_plain_map:
            keys = allowed_keys or [ScalarShape("string", constraints=[])]
            return [UnlistedMember(key, self._member_value(alternative)) for key in keys]

        members = self._members_by_pattern(alternative, names, patterns, is_closed=is_closed)
        if members and allowed_keys is not None:
            self._skip_keyword(alternative, "propertyNames", "is not supported beside listed or patterned properties")
        return members

    def _members_by_pattern(
        self, alternative: Alternative, names: list[str], patterns: list[str], *, is_closed: bool
    ) -> list[UnlistedMember]:
        """A key's value must meet the schema of every pattern that the key matches, so each set gets a member."""
        members = []
        for matched_patterns in _pattern_sets(patterns, is_closed=is_closed):
            value = self._member_value(alternative, matched_patterns=matched_patterns)
            if value.is_forbidden:
                continue

            conditions = [
                ("" if pattern in matched_patterns else "~") + search_terminal(pattern) for pattern in patterns
            ]
            key = KeyPattern(names, conditions)
            terminal = key.json_terminal()
            self.document.spend_steps(len(terminal) / 32)
            if patterns and self.scalars.compile_error(terminal):
                self._skip_keyword(alternative, "patternProperties", "has patterns too complex to tell apart")
            elif not patterns or not self.scalars.is_empty(terminal):
                members.append(UnlistedMember(key, value))
        return members

    def _skip_keyword(self, alternative: Alternative, keyword: str, reason: str) -> None:
        first_part = _parts_with(alternative, keyword)[0]
        self.document.skip_keyword(first_part.location, keyword, reason)

    def _mark_satisfiable(self) -> None:
        """Repeats until nothing changes, since a recursive value is possible only if the recursion can end."""
        has_changed = True
        while has_changed:
            has_changed = False
            for value in reversed(self.values.values()):  # Inner values were added later, and are decided first.
                self.document.spend_steps((1 + len(value.shapes)) / 8)
                if not value.is_satisfiable and any(can_be_satisfied(shape) for shape in value.shapes):
                    value.is_satisfiable = True
                    has_changed = True

    def _relax_unsatisfiable(self) -> None:
        """Lets the innermost value that makes the root impossible be anything, unless the schema is strict."""
        value = _innermost_unsatisfiable(self.root)
        if self.document.strict or value is self.root:
            raise SchemaError(f"nothing matches the schema at {pointer(value.location)}.")
        value.shapes = self._any_value.shapes
        value.is_satisfiable = True
        self._mark_satisfiable()


def _parts_with(alternative: Alternative, keyword: str) -> list[Subschema]:
    return [part for part in alternative if keyword in part.keywords]


def _enumerated_names(allowed_keys: list[ScalarShape] | None) -> list[str] | None:
    """Every name that `propertyNames` allows, or None if it does not enumerate them all."""
    if allowed_keys is None:
        return None
    names: list[str] = []
    for key in allowed_keys:
        if not key.literals:
            return None
        names += key.literals
    return names


def _remove_key_pattern(part: Subschema, pattern: str) -> None:
    """Any unlisted key might match the pattern, so it may then have the pattern's value or the additional one."""
    remaining_patterns = dict(part.keywords["patternProperties"])
    pattern_schema = remaining_patterns.pop(pattern)
    additional_schema = part.keywords.get("additionalProperties", False)

    part.keywords["patternProperties"] = remaining_patterns
    part.keywords["additionalProperties"] = {"anyOf": [pattern_schema, additional_schema]}
    part.children.pop(("additionalProperties",), None)  # This was parsed from the keyword's earlier value.


def _pattern_sets(patterns: list[str], *, is_closed: bool) -> Iterator[tuple[str, ...]]:
    """Each set of patterns that one unlisted key may match. In a closed object it must match at least one."""
    min_size = 1 if is_closed else 0
    max_size = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
    for size in range(min_size, max_size + 1):
        yield from combinations(patterns, size)


def _innermost_unsatisfiable(root: SchemaValue) -> SchemaValue:
    """Follows required values that are unsatisfiable, until there is none or they lead round in a cycle."""
    value = root
    visited = {root}
    while True:
        required_values = []
        for shape in value.shapes:
            if not isinstance(shape, ScalarShape):
                required_values += shape.required_values()

        candidates = [inner for inner in required_values if not inner.is_satisfiable and inner not in visited]
        if not candidates:
            return value
        value = candidates[0]
        visited.add(value)
