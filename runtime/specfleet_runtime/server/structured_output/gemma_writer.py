"""Writes a graph of values as a grammar in Gemma 4's syntax, which differs from JSON only in its strings and keys."""

import re

from specfleet_protocol.errors import quoted
from specfleet_runtime.server.outputs.tools.syntax import GemmaSyntax
from specfleet_runtime.server.structured_output.added_tokens import AddedTokens, lark_string
from specfleet_runtime.server.structured_output.json_schema.document import SchemaError
from specfleet_runtime.server.structured_output.json_schema.scalars import ScalarShape
from specfleet_runtime.server.structured_output.json_schema.shapes import KeyPattern
from specfleet_runtime.server.structured_output.json_schema.writer import (
    SCALAR_RULE_PREFIX,
    TERMINAL_PREFIX,
    LarkWriter,
)
from specfleet_runtime.server.structured_output.unquoted_strings import string_terminals, text_without

# A key has no quotes, so it ends at the first colon. A brace in its place would close the object.
LISTED_KEY = re.compile("[^:}][^:]*")
UNLISTED_KEY = r"/[^:,{}<\s][^:{}<\n]{0,127}/"


class GemmaWriter(LarkWriter):
    preamble = ()  # The model writes no white space between values, and in a string it counts.

    def __init__(self, syntax: GemmaSyntax, added_tokens: AddedTokens, strict: bool) -> None:
        super().__init__()
        self._quote = syntax.quote
        self._quote_token = added_tokens.any_token([syntax.quote])
        self._strict = strict

    def _scalar_options(self, scalars: list[ScalarShape]) -> list[str]:
        options = super()._scalar_options([scalar for scalar in scalars if scalar.kind != "string"])
        texts = [self._text_terminal(scalar) for scalar in scalars if scalar.kind == "string"]
        if not texts:
            return options

        body = self._define(TERMINAL_PREFIX, f"({' | '.join(texts)}) & {text_without(self._quote)}")
        if self._quote_token:
            return [*options, self._define(SCALAR_RULE_PREFIX, f"{self._quote_token} {body} {self._quote_token}")]
        quote = lark_string(self._quote)
        return [*options, self._define(TERMINAL_PREFIX, f"{quote} {body} {quote}")]

    def _listed_key(self, name: str) -> str:
        if not LISTED_KEY.fullmatch(name):
            raise SchemaError(f"this model's calls cannot have a key named {quoted(name)}.")
        return lark_string(name)

    def _unlisted_key(self, key: ScalarShape | KeyPattern) -> str:
        if isinstance(key, ScalarShape):
            conditions = [self._text_terminal(key)]
        else:
            conditions = [*key.conditions]
            if key.other_than:
                conditions.append(f"~({' | '.join(map(lark_string, key.other_than))})")
        return self._define(TERMINAL_PREFIX, " & ".join([UNLISTED_KEY, *conditions]))

    def _text_terminal(self, string: ScalarShape) -> str:
        """A terminal for what stands between the quotes."""
        if string.literals is not None:
            return f"({' | '.join(map(lark_string, string.literals))})"

        conditions = ["/(?s:.*)/"]
        for constraint in string.constraints:
            terminals = list(filter(None, string_terminals(constraint).values()))
            if self._strict and not terminals:
                raise SchemaError(f"this model's calls cannot meet the {min(constraint)} of a string.")
            conditions += terminals
        return f"({' & '.join(conditions)})"
