"""Writes a graph of values as a grammar in llguidance's dialect of Lark.

A value that may be an array or an object gets a rule `v0`, `v1` and so on, whose helper rules extend that name.
A scalar gets a terminal such as `T0` or a rule such as `s1`, which all the scalars that are alike share.
"""

from specfleet_runtime.server.structured_output.json_schema.scalars import (
    WHITESPACE,
    ScalarShape,
    constrained_expression,
    literal_terminal,
)
from specfleet_runtime.server.structured_output.json_schema.shapes import (
    ArrayShape,
    KeyPattern,
    ObjectShape,
    SchemaValue,
    can_be_satisfied,
)
from specfleet_runtime.server.structured_output.unordered_members import (
    CountRange,
    ObjectMember,
    separated,
    unordered_member_rules,
)

# It is one terminal, which is much faster than a rule. Unlike llguidance's own, it allows the escape `\/`.
STRING = (
    r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}'
    r'|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*"/'
)
COMMA = '","'
TERMINAL_PREFIX = "T"  # In Lark, a name in capitals is a terminal, and any other is a rule.
SCALAR_RULE_PREFIX = "s"


class LarkWriter:
    """Writes the grammar of JSON. A subclass may spell scalars and keys in another way. Each is used once."""

    preamble: tuple[str, ...] = ('%llguidance {"ignore_once": true}', f"%ignore /{WHITESPACE}/")

    def __init__(self) -> None:
        self._lines = list(self.preamble)
        self._value_names: dict[SchemaValue, str] = {}
        self._pending: list[SchemaValue] = []  # These have a name, and their rule is still to be written.
        self._scalar_names: dict[str, str] = {}  # By the expression that each name stands for.
        self._object_names: dict[tuple[object, ...], str] = {}  # Objects that are alike share a rule.

    def write(self, root: SchemaValue) -> str:
        """Returns a nested grammar, whose names and white space are its own wherever it is put."""
        start = self._value_name(root)
        while self._pending:
            self._write_value_rule(self._pending.pop())
        return "\n".join(["%lark {", *self._lines, f"start: {start}", "}"])

    def _write_value_rule(self, value: SchemaValue) -> None:
        name = self._value_names[value]
        options = self._scalar_options(_scalar_shapes(value))

        satisfiable_shapes = [shape for shape in value.shapes if can_be_satisfied(shape)]
        for index, shape in enumerate(satisfiable_shapes):
            if isinstance(shape, ArrayShape):
                options.append(self._array_expression(f"{name}_{index}", shape))
            elif isinstance(shape, ObjectShape):
                options.append(self._object_expression(f"{name}_{index}", shape))
        self._lines.append(f"{name}: {' | '.join(options)}")

    def _value_name(self, value: SchemaValue) -> str:
        """A value that is only ever a scalar is defined at once. Any other is defined later, since it may recur."""
        if value in self._value_names:
            return self._value_names[value]

        scalars = _scalar_shapes(value)
        if len(scalars) == len(value.shapes):
            options = self._scalar_options(scalars)
            name = options[0] if len(options) == 1 else self._define(SCALAR_RULE_PREFIX, " | ".join(options))
        else:
            name = f"v{len(self._value_names)}"
            self._pending.append(value)
        self._value_names[value] = name
        return name

    def _define(self, prefix: str, expression: str) -> str:
        """Returns the name of a scalar's expression, and defines it if this is its first use."""
        if expression not in self._scalar_names:
            name = f"{prefix}{len(self._scalar_names)}"
            self._scalar_names[expression] = name
            self._lines.append(f"{name}: {expression}")
        return self._scalar_names[expression]

    def _scalar_options(self, scalars: list[ScalarShape]) -> list[str]:
        """Returns one name for all the listed values together, and one for each other shape."""
        literals = dict.fromkeys(literal_terminal(value) for scalar in scalars for value in scalar.literals or ())
        options = []
        if literals:
            options.append(self._define(TERMINAL_PREFIX, " | ".join(literals)))

        for scalar in scalars:
            if scalar.literals is not None:
                continue
            if scalar.kind == "string" and not scalar.constraints:
                options.append(self._define(TERMINAL_PREFIX, STRING))
            else:
                expression = constrained_expression(scalar.kind, scalar.constraints)
                options.append(self._define(SCALAR_RULE_PREFIX, expression))
        return list(dict.fromkeys(options))

    def _array_expression(self, name: str, array: ArrayShape) -> str:
        min_count = array.count.min_count
        max_count = _max_satisfiable_items(array)

        # There is a segment for each item of the prefix, and a last one for one or more further items.
        segments = [self._value_name(value) for value in array.prefix[:max_count]]
        prefix_length = len(segments)
        if max_count is None or max_count > prefix_length:
            rest_count = CountRange(
                min_count=max(min_count - prefix_length, 1),
                max_count=None if max_count is None else max_count - prefix_length,
            )
            rest = separated(self._value_name(array.rest), COMMA, rest_count)
            if prefix_length == 0 and min_count == 0:
                return f'"[" ({rest})? "]"'
            segments.append(rest)

        # The array may close after the required segments, or after any later one. Each option extends the one before.
        num_required = min(min_count, len(segments))
        required_segments = f" {COMMA} ".join(segments[:num_required])
        options = [required_segments or '""']
        for index in range(num_required, len(segments)):
            separator = COMMA if index > 0 else ""
            self._lines.append(f"{name}_{index}: {options[-1]} {separator} {segments[index]}")
            options.append(f"{name}_{index}")
        return f'"[" ({" | ".join(options)}) "]"'

    def _object_expression(self, name: str, shape: ObjectShape) -> str:
        members = []
        for property_name, value in shape.properties.items():
            if value.is_satisfiable:
                key = self._listed_key(property_name)
                is_required = property_name in shape.required
                members.append(ObjectMember(key, f'":" {self._value_name(value)}', required=is_required))

        extra = []
        for member in shape.unlisted:
            if member.value.is_satisfiable:
                key = self._unlisted_key(member.key)
                extra.append(f'{key} ":" {self._value_name(member.value)}')

        signature = (*members, *extra, shape.count)
        if signature not in self._object_names:
            self._object_names[signature] = name
            self._lines += unordered_member_rules(
                name, members, separator=COMMA, end='"}"', extra=extra, count=shape.count
            )
        return f'"{{" {self._object_names[signature]}'

    def _listed_key(self, name: str) -> str:
        """A name beyond ASCII has two spellings, which need a terminal of their own."""
        terminal = literal_terminal(name)
        return terminal if name.isascii() else self._define(TERMINAL_PREFIX, terminal)

    def _unlisted_key(self, key: ScalarShape | KeyPattern) -> str:
        if isinstance(key, ScalarShape):
            return self._scalar_options([key])[0]
        return self._define(TERMINAL_PREFIX, key.json_terminal())


def _scalar_shapes(value: SchemaValue) -> list[ScalarShape]:
    return [shape for shape in value.shapes if isinstance(shape, ScalarShape)]


def _max_satisfiable_items(array: ArrayShape) -> int | None:
    """An array must end before the first item that nothing can satisfy. None stands for no limit."""
    max_count = array.count.max_count
    for index, value in enumerate([*array.prefix, array.rest]):
        if not value.is_satisfiable:
            return index if max_count is None else min(max_count, index)
    return max_count
