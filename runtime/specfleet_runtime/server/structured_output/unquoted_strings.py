"""Terminals for strings that are written as they are, without JSON's quotes and escapes."""

import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from specfleet_runtime.server.outputs.tools.xml_parameters import JsonSchema
from specfleet_runtime.server.structured_output.json_schema.scalars import search_terminal

ANY_TEXT = "/(?s:.*)/"


def text_without(tag: str) -> str:
    """A terminal for the texts that do not hold a tag, whose only "<" is its first character.

    A complement would be shorter. But llguidance could then rule out a text that holds the tag only by trying every
    length that `maxLength` allows, and it gives up before 100.
    """
    # After each "<", the text may follow the tag for a while, but must stop or differ before the tag's last character.
    after_bracket = ""
    for character in map(re.escape, reversed(tag[1:])):
        still_matching = f"|{character}{after_bracket}" if after_bracket else ""
        after_bracket = f"([^<{character}][^<]*{still_matching})?"
    regex = f"[^<]*(<{after_bracket})*"
    return f"/{regex_to_lark(regex, '')}/"


def string_terminals(schema: JsonSchema) -> dict[str, str | None]:
    """The terminals that a string must match, by the keywords that an error would name. None cannot be enforced."""
    terminals = {}
    if "minLength" in schema or "maxLength" in schema:
        min_length = _repetition_bound(schema.get("minLength", 0))
        max_length = _repetition_bound(schema.get("maxLength"))
        terminals["minLength and maxLength"] = f"/(?s:.{{{min_length},{max_length}}})/"
    if isinstance(schema.get("pattern"), str):
        terminals["pattern"] = search_terminal(schema["pattern"])
    return {keyword: terminal if _compiles(terminal) else None for keyword, terminal in terminals.items()}


def _repetition_bound(bound: Any) -> str:
    return str(bound) if type(bound) is int else ""


def _compiles(terminal: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: VALUE\nVALUE: {terminal}")
