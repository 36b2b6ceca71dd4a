"""Turns the arguments of a tool call from Gemma 4's syntax into JSON text as they arrive."""

from collections.abc import Callable

from specfleet_runtime.server.outputs.stop_checker import StopChecker
from specfleet_runtime.server.outputs.tools.arguments import escape_for_json
from specfleet_runtime.server.outputs.tools.syntax import GemmaSyntax


class GemmaArgumentsParser:
    """A state machine that takes a character at a time, and returns the JSON that it stands for."""

    def __init__(self, syntax: GemmaSyntax) -> None:
        self.remainder: str | None = None
        self._quote = syntax.quote
        self._state: Callable[[str], str] = self._outside_strings
        self._open_brackets: list[str] = []
        self._quote_checker = StopChecker([self._quote])

    def push(self, new_text: str) -> str:
        json_text = ""
        for index, character in enumerate(new_text):
            json_text += self._state(character)
            if character == "}" and not self._open_brackets:
                self.remainder = new_text[index + 1 :]
                break
        return json_text

    def _outside_strings(self, character: str) -> str:
        if character == self._quote[0]:
            self._state = self._in_opening_quote
            return self._in_opening_quote(character)

        if character in "{[":
            self._open_brackets.append(character)
        elif character in "}]":
            del self._open_brackets[-1:]
        if character in "{," and self._open_brackets[-1:] == ["{"]:
            self._state = self._before_key
        return ", " if character == "," else character

    def _before_key(self, character: str) -> str:
        if character == "}":
            self._state = self._outside_strings
            return self._outside_strings(character)
        self._state = self._in_key
        return '"' + self._in_key(character)

    def _in_key(self, character: str) -> str:
        if character != ":":
            return escape_for_json(character)
        self._state = self._outside_strings
        return '": '

    def _in_opening_quote(self, character: str) -> str:
        return self._up_to_quote(character, next_state=self._in_string)

    def _in_string(self, character: str) -> str:
        return self._up_to_quote(character, next_state=self._outside_strings)

    def _up_to_quote(self, character: str, next_state: Callable[[str], str]) -> str:
        json_text = escape_for_json(self._quote_checker.push(character))
        if not self._quote_checker.matched:
            return json_text
        self._quote_checker = StopChecker([self._quote])
        self._state = next_state
        return json_text + '"'
