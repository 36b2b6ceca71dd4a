"""Splits a completion into its content and its tool calls as it arrives. The grammar keeps the calls well formed."""

import re
from collections.abc import Callable, Mapping

from specfleet_protocol.outputs import ToolCallDelta
from specfleet_runtime.server.outputs.stop_checker import StopChecker
from specfleet_runtime.server.outputs.tools.arguments import ArgumentsParser, JsonArgumentsParser, XmlArgumentsParser
from specfleet_runtime.server.outputs.tools.formats import CALL_INDEX_PATTERN, SHORT_ID_LENGTH, ToolFormat
from specfleet_runtime.server.outputs.tools.gemma_arguments import GemmaArgumentsParser
from specfleet_runtime.server.outputs.tools.syntax import GemmaSyntax, JsonSyntax, XmlSyntax
from specfleet_runtime.server.outputs.tools.xml_parameters import JsonSchema

ID_LENGTH = 24


class ToolParser:
    """A state machine that reads content until calls begin, and then the header and the arguments of each call."""

    def __init__(
        self,
        tool_format: ToolFormat,
        schemas: Mapping[str, JsonSchema],
        calls_at_start_only: bool,
        id_digits: Callable[[int], str],
    ) -> None:
        """`schemas` has the parameters of each function by its name. They give the values of an XML call their types.

        `calls_at_start_only` is for a completion that is either calls or JSON, whose strings may hold anything.
        `id_digits` gives the hex digits for the id of the call with some index.
        """
        self.num_calls = 0
        self._format = tool_format
        self._schemas = schemas
        self._id_digits = id_digits
        self._names = list(schemas)
        # The pattern has a group for each function, in that order.
        self._header_pattern = re.compile("|".join(f"({_header_pattern(tool_format, name)})" for name in schemas))

        # Any of these texts shows that the calls have begun.
        self._call_starts = [text for text in (*tool_format.start_tags, tool_format.header_prefix) if text]
        if not tool_format.needs_start_tag:
            self._call_starts += [start for name in schemas for start in tool_format.header_starts(name)]
        calls_may_follow_content = tool_format.needs_start_tag and not calls_at_start_only
        self._start_checker = StopChecker(self._call_starts) if calls_may_follow_content else None

        self._state = self._before_calls
        self._arguments_parser: ArgumentsParser = JsonArgumentsParser()
        self._held_text = ""
        self._content = ""
        self._deltas: list[ToolCallDelta] = []

    def push(self, new_text: str) -> str:
        """Returns the text that is not part of a call."""
        while new_text:
            new_text = self._state(new_text)
        content = self._content
        self._content = ""
        return content

    def flush(self) -> str:
        """Returns what was held back as the start of a call that never came."""
        if self._state != self._before_calls:
            return ""
        return self._start_checker.flush() if self._start_checker else self._held_text

    @property
    def has_deltas(self) -> bool:
        return bool(self._deltas)

    def pop_deltas(self) -> list[ToolCallDelta]:
        deltas = self._deltas
        self._deltas = []
        return deltas

    # Each state consumes what it can of the new text, and returns the rest.

    def _before_calls(self, new_text: str) -> str:
        if self._start_checker:
            self._content += self._start_checker.push(new_text)
            if self._start_checker.matched:
                self._state = self._in_header
                self._held_text = self._start_checker.matched  # It may be the start of the header.
            return self._start_checker.text_after_match

        # The beginning of the completion decides whether all of it is calls or all of it is content.
        text = self._held_text + new_text
        if any(start.startswith(text) for start in self._call_starts):
            self._held_text = text
            return ""
        self._held_text = ""
        self._state = self._in_header if text.startswith(tuple(self._call_starts)) else self._in_content
        return text

    def _in_content(self, new_text: str) -> str:
        self._content += new_text
        return ""

    def _in_header(self, new_text: str) -> str:
        self._held_text += new_text
        header = self._header_pattern.search(self._held_text)
        if not header:
            return ""

        assert header.lastindex
        self._begin_call(self._names[header.lastindex - 1])
        remainder = self._held_text[header.end() :]
        self._held_text = ""
        self._state = self._in_arguments
        return remainder

    def _in_arguments(self, new_text: str) -> str:
        arguments = self._arguments_parser.push(new_text)
        if arguments:
            if not self._deltas:
                self._deltas.append(ToolCallDelta(index=self.num_calls - 1))
            self._deltas[-1].arguments += arguments
        if self._arguments_parser.remainder is None:
            return ""
        self._state = self._in_header
        return self._arguments_parser.remainder

    def _begin_call(self, name: str) -> None:
        random_digits = self._id_digits(self.num_calls)[:ID_LENGTH]
        call_id = random_digits[:SHORT_ID_LENGTH] if self._format.call_ids == "short" else f"call_{random_digits}"
        self._deltas.append(ToolCallDelta(index=self.num_calls, id=call_id, name=name))
        self.num_calls += 1

        match self._format.syntax:
            case JsonSyntax():
                self._arguments_parser = JsonArgumentsParser()
            case XmlSyntax() as syntax:
                self._arguments_parser = XmlArgumentsParser(self._schemas[name], syntax)
            case GemmaSyntax() as syntax:
                self._arguments_parser = GemmaArgumentsParser(syntax)


def _header_pattern(tool_format: ToolFormat, name: str) -> str:
    patterns = []
    for parts in tool_format.headers_for(name):
        pattern = re.escape(tool_format.header_prefix) + CALL_INDEX_PATTERN.join(map(re.escape, parts))
        if parts[-1].endswith(name):  # Only the start of the arguments shows that it is not a longer name.
            pattern += "(?=[<{])"
        patterns.append(pattern)
    return "|".join(patterns)
