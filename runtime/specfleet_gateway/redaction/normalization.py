"""Normalizes a text to what a model would understand, so that a value is found however it is spelt.

Escapes are decoded, full-width forms and other scripts' digits become ASCII, and invisible characters are dropped.
Recognizers search the normalized text, and their spans are mapped back to the original for replacement.
"""

import html
import itertools
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from urllib.parse import unquote

from specfleet_gateway.redaction.entities import CheckBudget
from specfleet_gateway.redaction.offsets import OffsetMap

MAX_ESCAPE_DEPTH = 4  # Escapes nest, as in JSON inside JSON.
REPLACEMENTS_PER_CHECK = 4  # A replacement is cheaper than the other things that the budget counts.

# These are backslash, URL and HTML escapes. Every repetition is bounded, so Python's own engine takes linear time here,
# and it is quicker than RE2 over many small matches.
_ESCAPE = re.compile(
    r"""\\(?:u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|x[0-7][0-9a-fA-F]|[nrt\\/"'@._+ ()-])"""
    r"|%(?:[0-7][0-9a-fA-F]|[cdCD][0-9a-fA-F]%[89abAB][0-9a-fA-F]|[eE][0-9a-fA-F](?:%[89abAB][0-9a-fA-F]){2})"
    r"|&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z]{2,16});"
)
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# These joiners, fillers and variation selectors are invisible, though Unicode does not call them format characters.
_INVISIBLE = {0x34F, 0x115F, 0x1160, 0x3164, 0xFFA0, *range(0xFE00, 0xFE10), *range(0xE0100, 0xE01F0)}


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" or ord(character) in _INVISIBLE:
        return ""
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if character in "\u2010\u2011\u2012\u2013\u2212":  # hyphens, and the dashes that editors put between digits
        return "-"
    if character in "\u201c\u201d":  # curly quotes
        return '"'
    # A footnote's mark is not part of the number before it, and a trade mark sign is not part of a name.
    if category == "No" or character == "\u2122":
        return character
    compatible = unicodedata.normalize("NFKC", character)
    return compatible if compatible.isascii() else character


def _build_character_table() -> dict[str, str]:
    """It covers the basic plane, the mathematical letters and digits, and the tags and variation selectors."""
    table = {}
    for code_point in itertools.chain(range(0x80, 0x10000), range(0x1D400, 0x1D800), range(0xE0000, 0xE01F0)):
        character = chr(code_point)
        normalized = _normalize_character(character)
        if normalized != character:
            table[character] = normalized
    return table


_CHARACTER_TABLE = _build_character_table()
# The characters beyond the basic plane are given as ranges, since `re` would test listed ones one by one.
_IN_BASIC_PLANE = "".join(character for character in _CHARACTER_TABLE if character <= "\uffff")
_CHARACTER_TO_NORMALIZE = re.compile(f"[{_IN_BASIC_PLANE}\U0001d400-\U0001d7ff\U000e0000-\U000e01ef]")


def _look_up_character(character: str) -> str:
    return _CHARACTER_TABLE.get(character, character)


def _decode_escape(escape: str) -> str:
    if escape[0] == "%":
        return unquote(escape)
    if escape[0] == "&":
        return html.unescape(escape)
    if escape[1] in "ux":
        return chr(int(escape[2:], 16))
    return _CONTROL_ESCAPES.get(escape[1], escape[1])


class NormalizedText:
    def __init__(self, original: str, budget: CheckBudget) -> None:
        self.original = original
        self.normalized = original
        self._passes: list[OffsetMap] = []  # Each maps the output of one pass back to its input.
        for _ in range(MAX_ESCAPE_DEPTH):
            if not self.normalized.isascii():
                self._replace_all(_CHARACTER_TO_NORMALIZE, _look_up_character, budget)
            if not self._replace_all(_ESCAPE, _decode_escape, budget):
                break

    def original_span(self, start: int, end: int) -> tuple[int, int]:
        for offsets in reversed(self._passes):
            start = offsets.map_start(start)
            end = offsets.map_end(end)
        return start, end

    def normalized_span(self, start: int, end: int) -> tuple[int, int]:
        """The inverse of `original_span`, by binary search."""

        def to_original(offset: int) -> int:
            return self.original_span(offset, offset)[0]

        offsets = range(len(self.normalized))
        return bisect_left(offsets, start, key=to_original), bisect_left(offsets, end, key=to_original)

    def _replace_all(self, pattern: re.Pattern[str], convert: Callable[[str], str], budget: CheckBudget) -> bool:
        """Returns whether anything changed."""
        offsets = OffsetMap()
        num_changes = 0

        def replace(match: re.Match[str]) -> str:
            nonlocal num_changes
            converted = convert(match[0])
            if converted != match[0]:
                offsets.add(match.start() - offsets.length_change, len(converted), len(match[0]))
                num_changes += 1
                if num_changes % REPLACEMENTS_PER_CHECK == 0:
                    budget.spend()
            return converted

        self.normalized = pattern.sub(replace, self.normalized)
        if num_changes:
            self._passes.append(offsets)
        return num_changes > 0
