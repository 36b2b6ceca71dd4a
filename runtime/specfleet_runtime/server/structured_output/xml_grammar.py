"""The grammar of a function's parameters in XML, each written like `<parameter=NAME>VALUE</parameter>`.

A string is written without quotes, and any other value as JSON. A value is matched in one of three ways:

- as free text, if it may be any string, or if its strings cannot be told from its other values;
- by a terminal, for a constrained string, a boolean or null;
- by a rule from the JSON schema compiler, for a number, an array or an object.
"""

import json
from collections.abc import Iterable
from typing import Any

from specfleet_protocol.errors import quoted
from specfleet_runtime.server.outputs.tools.syntax import XmlSyntax
from specfleet_runtime.server.outputs.tools.xml_parameters import (
    ANNOTATIONS,
    INEXACT,
    JsonSchema,
    TypedBranch,
    enum_values,
    listed_parameters,
    typed_branches,
    unlisted_parameter_schema,
    value_to_json,
)
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens, lark_string
from specfleet_runtime.server.structured_output.json_schema.compiler import compile_json_schema
from specfleet_runtime.server.structured_output.json_schema.document import SchemaError
from specfleet_runtime.server.structured_output.unordered_members import ObjectMember, unordered_member_rules
from specfleet_runtime.server.structured_output.unquoted_strings import ANY_TEXT, string_terminals, text_without

BRANCH_BYTES = 4  # Each alternative of a parameter counts for this much, even if it adds nothing to the grammar.

_LITERAL_SPELLINGS = {"null": ("null", "None"), "boolean": ("true", "True", "false", "False")}
# The grammar cannot enforce these keywords on an unquoted string, or on a call as a whole.
_ANY_TYPE_KEYWORDS = {INEXACT, "not", "if", "$dynamicRef"}
_UNSUPPORTED_FOR_STRINGS = _ANY_TYPE_KEYWORDS | {"format", "contentEncoding", "contentMediaType"}
_UNSUPPORTED_FOR_OBJECTS = _ANY_TYPE_KEYWORDS | {
    "const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
}  # fmt: skip


class XmlGrammar:
    """Collects the rules for the functions of one request."""

    def __init__(self, added_tokens: AddedTokens, syntax: XmlSyntax, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._function_index = 0
        self._json_rule_names: dict[object, str] = {}
        self._added_tokens = added_tokens
        self._syntax = syntax
        self._tag_tokens = added_tokens.found_in(syntax.tags)
        self._value_end = self._text_expression(syntax.padding + syntax.value_end + syntax.line_break)
        self.rules = self._free_text_rules()

    def arguments(self, parameters: JsonSchema, strict: bool) -> str:
        """Returns the rule for a function's parameters, in any order, and the tag that ends them."""
        self._function_index += 1
        branches = typed_branches(parameters, parameters)
        object_schemas = [branch.schema for branch in branches if branch.type == "object"]
        if strict:
            if len(object_schemas) != 1:
                raise SchemaError("an XML call cannot choose between several sets of parameters.")
            _reject_keywords(object_schemas[0].keys() & _UNSUPPORTED_FOR_OBJECTS, "the parameters as a whole")

        listed_schemas = listed_parameters(parameters)
        unlisted_schema = unlisted_parameter_schema(parameters)
        required = _required_by_all(object_schemas)
        # A required name need not be listed. It then has the schema of the unlisted ones, or else any value.
        schemas = dict.fromkeys(required, unlisted_schema or True) | listed_schemas

        members = []
        for name, schema in schemas.items():
            if self._syntax.name_end[0] in name:
                raise SchemaError(f"an XML call cannot have a parameter named {quoted(name)}.")
            if schema is not False:
                key = self._text_expression(self._syntax.name_start + name + self._syntax.name_end)
                value = self._value_rule(name, schema, parameters, strict)
                members.append(ObjectMember(key, value, required=name in required))

        extra = []
        if unlisted_schema is not False:
            key = self._unlisted_key([*listed_schemas, *required])
            value = self._value_rule("additionalProperties", unlisted_schema, parameters, strict)
            extra.append(f"{key} {value}")

        rule_name = f"parameters_{len(self.rules)}"
        end = self._text_expression(self._syntax.end)
        self.rules += unordered_member_rules(rule_name, members, separator="", end=end, extra=extra)
        return rule_name

    def _free_text_rules(self) -> list[str]:
        """A string may hold anything but the closing tag and the line break after it."""
        added_tokens = self._added_tokens
        closing_tag = self._syntax.value_end
        text = added_tokens.interleaved_with_text("VALUE", added_tokens.visible - {closing_tag})

        # The closing tag may be spelt out in ordinary tokens, even where the vocabulary has one token for it.
        ending = closing_tag + self._syntax.line_break
        endings = "spelt_parameter_end"
        if closing_tag in added_tokens.ids:
            endings += f" | VALUE? {self._text_expression(ending)}"
        return [
            f"free_text: {text} ({endings})",
            f"spelt_parameter_end[lazy]: {ANY_TEXT} {lark_string(ending)}",
            "VALUE: /(?s:.+)/",
            f"INSIDE_PARAMETER: {text_without(closing_tag)}",
        ]

    def _unlisted_key(self, names: list[str]) -> str:
        """Returns an expression for the opening tags of a parameter that has none of these names."""
        other_name = rf"/[^{self._syntax.name_end[0]}\n]{{1,128}}/"
        if names:
            other_name += f" & ~({_any_string(names)})"
        return self._between_tags(self._syntax.name_start, f"({other_name})", self._syntax.name_end)

    def _between_tags(self, before: str, pattern: str, after: str) -> str:
        """Tags are part of the pattern's terminal, or a pattern that could go on would swallow the start of one.

        A terminal cannot hold an added token, so it ends where one begins.
        """
        head, text_before = self._added_tokens.split_after_last_token(before, self._tag_tokens)
        text_after, tail = self._added_tokens.split_before_first_token(after, self._tag_tokens)
        terminal = self._terminal(f"{lark_string(text_before)} {pattern} {lark_string(text_after)}")
        return f"{self._text_expression(head)} {terminal} {self._text_expression(tail)}"

    def _value_rule(self, name: str, schema: Any, root: JsonSchema, strict: bool) -> str:
        """Returns the rule for a value and its closing tag."""
        branches = typed_branches(schema, root)
        self._count_bytes(BRANCH_BYTES * len(branches))
        scalars = [branch for branch in branches if branch.type not in ("object", "array")]
        if strict and any(INEXACT in branch.schema for branch in scalars):
            _reject_keywords({INEXACT}, quoted(name))

        strings = [branch for branch in branches if branch.type == "string"]
        non_strings = [branch for branch in branches if branch.type != "string"]
        if _is_ambiguous(strings, non_strings):
            has_constraints = any(branch.schema.keys() - ANNOTATIONS - {"type"} for branch in branches)
            if strict and has_constraints:
                raise SchemaError(f"an XML call cannot tell the strings of {quoted(name)} from its other values.")
            return "free_text"

        patterns = [_string_pattern(name, branch, strict) for branch in strings]
        if ANY_TEXT in patterns or not branches:
            return "free_text"
        patterns += [_literal_pattern(branch) for branch in non_strings if branch.type in _LITERAL_SPELLINGS]

        alternatives = []
        if patterns:
            alternatives.append(self._unquoted_value(patterns))
        for json_schema in _json_schemas(schema, strings, non_strings):
            rule_name = self._json_rule(name, json_schema, root, strict)
            alternatives.append(f"{rule_name} {self._value_end}")
        return f"{self._text_expression(self._syntax.padding)} ({' | '.join(alternatives)})"

    def _json_rule(self, name: str, schema: JsonSchema, root: JsonSchema, strict: bool) -> str:
        """Returns the name of a rule for a value in JSON. Parameters that have the same schema share one."""
        schema_text = json.dumps({keyword: value for keyword, value in schema.items() if keyword != "description"})
        has_reference = '"$ref"' in schema_text
        scope = self._function_index if has_reference else None  # A reference means something else in each function.
        cache_key = (schema_text, strict, scope)
        if cache_key in self._json_rule_names:
            return self._json_rule_names[cache_key]

        document = {"properties": {name: schema}}
        if has_reference:
            # It may lead to any part of the function's schema, all of which is then read again.
            siblings = root["properties"] if isinstance(root.get("properties"), dict) else {}
            document = root | {"properties": siblings | {name: schema}}
            self._count_bytes(len(siblings))
        expression = compile_json_schema(document, strict=strict, at=("properties", name))
        self._count_bytes(len(expression))

        rule_name = f"json_{len(self.rules)}"
        self.rules.append(f"{rule_name}: {expression}")
        self._json_rule_names[cache_key] = rule_name
        return rule_name

    def _unquoted_value(self, patterns: list[str]) -> str:
        syntax = self._syntax
        value = f"(({' | '.join(patterns)}) & INSIDE_PARAMETER)"
        return self._between_tags("", value, syntax.padding + syntax.value_end + syntax.line_break)

    def _terminal(self, definition: str) -> str:
        self._count_bytes(len(definition))
        name = f"XML_{len(self.rules)}"
        self.rules.append(f"{name}: {definition}")
        return name

    def _count_bytes(self, size: int) -> None:
        """Many parameters can refer to one large definition, so the work is stopped as soon as it is too much."""
        self._num_bytes += size
        if self._num_bytes > self._max_bytes:
            raise SchemaError(f"with them the tools make a grammar of more than {self._max_bytes} bytes.")

    def _text_expression(self, text: str) -> str:
        return self._added_tokens.text_expression(text, self._tag_tokens)


def _any_string(texts: Iterable[str]) -> str:
    return " | ".join(lark_string(text) for text in texts)


def _required_by_all(object_schemas: list[JsonSchema]) -> list[str]:
    """The names that every one of the schemas requires, in the order of the first."""
    if not object_schemas:
        return []
    first, *others = [_required_names(schema) for schema in object_schemas]
    return [name for name in first if all(name in names for names in others)]


def _required_names(schema: JsonSchema) -> list[str]:
    """Whatever is malformed in `required` is ignored."""
    required = schema.get("required")
    if not isinstance(required, list):
        return []
    return list(dict.fromkeys(name for name in required if isinstance(name, str)))


def _is_ambiguous(strings: list[TypedBranch], non_strings: list[TypedBranch]) -> bool:
    """Whether one of the strings could look like a number, an array or an object that is allowed too."""
    json_types = {branch.type for branch in non_strings} - _LITERAL_SPELLINGS.keys()
    if not json_types:
        return False
    for branch in strings:
        values = enum_values(branch)
        if values is None:
            return True
        # The parser puts quotes round a text that it reads as a string, so one that comes back as it was is misread.
        if any(value_to_json(value, json_types | {"string"}) == value for value in values):
            return True
    return False


def _json_schemas(schema: Any, strings: list[TypedBranch], non_strings: list[TypedBranch]) -> list[JsonSchema]:
    """The schemas of the values that are written as JSON. One that allows no string is kept whole."""
    json_branches = [branch for branch in non_strings if branch.type not in _LITERAL_SPELLINGS]
    if json_branches and not strings:
        return [schema]
    return [branch.schema | {"type": branch.type} for branch in json_branches]


def _literal_pattern(branch: TypedBranch) -> str:
    """A terminal's definition for null or for the allowed booleans, as JSON and Python spell them."""
    spellings = _LITERAL_SPELLINGS[branch.type]
    values = enum_values(branch)
    if values is not None and branch.type == "boolean":
        return _any_string(spelling for spelling in spellings if json.loads(spelling.lower()) in values)
    return _any_string(spellings)


def _string_pattern(name: str, branch: TypedBranch, strict: bool) -> str:
    """A terminal's definition for the strings that a schema allows."""
    if strict:
        _reject_keywords(branch.schema.keys() & _UNSUPPORTED_FOR_STRINGS, quoted(name))

    conditions = []
    values = enum_values(branch)
    if values is not None:
        conditions.append(f"({_any_string(values)})")
    for keyword, terminal in string_terminals(branch.schema).items():
        if terminal:
            conditions.append(terminal)
        elif strict:
            _reject_keywords({keyword}, quoted(name))
    return f"({' & '.join(conditions)})" if conditions else ANY_TEXT


def _reject_keywords(keywords: set[str], subject: str) -> None:
    if keywords:
        raise SchemaError(f"an XML call cannot meet the {min(keywords)} of {subject}.")
