"""One text of a request, from its analysis to its redacted form.

A text may have several parts, as a message's content does, and a value may be split between them. So entities' offsets
refer to the normalized parts laid end to end, and are mapped back to each original part when it is rewritten.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from specfleet_gateway.redaction.analyzer import Analyzer
from specfleet_gateway.redaction.entities import (
    NAME_TYPES,
    CheckBudget,
    Entity,
    EntityType,
    resolve_overlaps,
    sort_by_confidence,
)
from specfleet_gateway.redaction.known_values import KnownValues
from specfleet_gateway.redaction.labels.meaning import (
    MAX_LABEL_CHARS,
    NAME_MEANINGS,
    LabelMeaning,
    most_sensitive_label,
)
from specfleet_gateway.redaction.normalization import NormalizedText
from specfleet_gateway.redaction.placeholders import PlaceholderMap
from specfleet_gateway.redaction.recognizers.credentials import UNNORMALIZED_TEXT_RECOGNIZERS
from specfleet_gateway.redaction.recognizers.pattern import find_patterns
from specfleet_gateway.redaction.recognizers.replies import secrets_in_reply
from specfleet_protocol.texts import RequestText

DESCRIPTIONS_PER_CHECK = 4

_ALL_MEANINGS = frozenset(LabelMeaning)


class _Replacement(NamedTuple):
    start: int  # in an original part
    end: int
    text: str


class AnalyzedText:
    def __init__(self, text: RequestText, analyzer: Analyzer, budget: CheckBudget, *, is_reply: bool = False) -> None:
        """`is_reply` says that the message before this text asked for a secret."""
        budget.spend(len(text.parts) + len(text.descriptions) // DESCRIPTIONS_PER_CHECK)
        self.is_prose = text.prose
        self._parts = [NormalizedText(part, budget) for part in text.parts]
        self._part_starts = [0, *itertools.accumulate(len(part.normalized) for part in self._parts)]
        self._text = "".join(part.normalized for part in self._parts)

        self.names: list[Entity] = []  # `NameRecognizer` adds to these.
        self._values: list[Entity] = []  # every other type of entity
        # A long label may stand over each of many values, so only its end is read.
        descriptions = [description[-MAX_LABEL_CHARS:] for description in text.descriptions]
        label = most_sensitive_label(descriptions, _ALL_MEANINGS) or text.label[-MAX_LABEL_CHARS:]
        # A label such as `auth` finds no secret in a name, and must not hide a `lastName` beside it.
        name_label = most_sensitive_label(descriptions, NAME_MEANINGS) or label
        for start, part in self.parts():
            self._values += [entity.shifted(start) for entity in analyzer.find_values(part, label, budget)]
            if self.is_prose:
                self.names += [entity.shifted(start) for entity in analyzer.find_names(part, name_label, budget)]

        if is_reply:
            self._values += secrets_in_reply(self._text)
        if len(self._parts) > 1:
            self._values += self._find_across_parts(analyzer, budget)
        self._values += self._find_before_normalization(budget)

    def parts(self) -> Iterator[tuple[int, str]]:
        """Each part's offset and normalized text."""
        return zip(self._part_starts, (part.normalized for part in self._parts), strict=False)

    def redact(self, placeholders: PlaceholderMap, known: KnownValues, text_index: int) -> list[str]:
        """Texts are redacted in order, and no later one affects this one. So a conversation's prefix never changes."""
        replacements: list[list[_Replacement]] = [[] for _ in self._parts]
        for start, end, entity_type in self._final_entities(known, text_index):
            value = self._text[start:end]
            known.add(value, entity_type, text_index, self._text)
            placeholder = placeholders.for_value(entity_type, value)
            if placeholder == value:
                continue

            for index in range(self._part_index(start), self._part_index(end - 1) + 1):
                part = self._parts[index]
                start_in_part = max(start - self._part_starts[index], 0)
                end_in_part = min(end - self._part_starts[index], len(part.normalized))
                original_start, original_end = part.original_span(start_in_part, end_in_part)
                replacements[index].append(_Replacement(original_start, original_end, placeholder))
                placeholder = ""  # The rest of a value that runs on into other parts is deleted.

        return [_apply(part.original, edits) for part, edits in zip(self._parts, replacements, strict=True)]

    def _final_entities(self, known: KnownValues, text_index: int) -> list[Entity]:
        """The values found here win over the names, and over the repeats of known values."""
        if not self._values and not self.is_prose:
            return []
        values = resolve_overlaps(self._text, sort_by_confidence(self._values))
        for start, end, entity_type in values + self.names:
            known.add(self._text[start:end], entity_type, text_index, self._text)

        # Each of these has the index of the text in which its value first appeared.
        others = [(text_index, name) for name in self.names]
        if self.is_prose:
            for start, part in self.parts():
                others += [(first_index, entity.shifted(start)) for first_index, entity in known.find(part)]
        if not others:
            return values

        # The older name wins, so that it keeps its placeholder whatever words the name model joins to it.
        def rank(item: tuple[int, Entity]) -> tuple[bool, int, int, int]:
            first_index, entity = item
            return entity.entity_type in NAME_TYPES, first_index, -entity.length, entity.start

        return resolve_overlaps(self._text, values + [entity for _, entity in sorted(others, key=rank)])

    def _find_across_parts(self, analyzer: Analyzer, budget: CheckBudget) -> list[Entity]:
        known_edges = {(entity.entity_type, edge) for entity in self._values for edge in (entity.start, entity.end)}
        entities = []
        for entity in analyzer.find_values(self._text, "", budget):
            boundaries = self._part_starts[self._part_index(entity.start) + 1 : self._part_index(entity.end - 1) + 1]
            # An address that ends one part must not take in the word that starts the next. A secret may.
            extends_a_value = any((entity.entity_type, boundary) in known_edges for boundary in boundaries)
            if boundaries and (entity.entity_type is EntityType.SECRET or not extends_a_value):
                entities.append(entity)
        return entities

    def _find_before_normalization(self, budget: CheckBudget) -> Iterator[Entity]:
        for part_start, part in zip(self._part_starts, self._parts, strict=False):
            if part.normalized == part.original:
                continue
            for entity in find_patterns(UNNORMALIZED_TEXT_RECOGNIZERS, part.original, budget):
                start, end = part.normalized_span(entity.start, entity.end)
                yield Entity(part_start + start, part_start + end, EntityType.SECRET)

    def _part_index(self, offset: int) -> int:
        return bisect_right(self._part_starts, offset) - 1


def _apply(text: str, replacements: list[_Replacement]) -> str:
    pieces = []
    copied_to = 0
    for replacement in replacements:
        pieces += [text[copied_to : replacement.start], replacement.text]
        copied_to = replacement.end
    return "".join([*pieces, text[copied_to:]])
