"""Puts values back into an answer's text as it grows. No value needs escaping, so JSON in that text stays valid."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

from specfleet_gateway.redaction.placeholders import NAME
from specfleet_gateway.redaction.shifts import Shifts

# Some servers escape angle brackets in a tool call's arguments.
_OPEN, _CLOSE, _HALF_ESCAPE = r"(?:<|\\u003[cC])", r"(?:>|\\u003[eE])", r"\\(?:u(?:0(?:03?)?)?)?"
_PLACEHOLDER = re.compile(
    rf"\\\\|{_OPEN}(?P<name>{NAME}){_CLOSE}|(?P<begun>{_OPEN}[A-Z_]{{0,12}}[0-9]{{0,6}}(?:{_HALF_ESCAPE})?|{_HALF_ESCAPE})\Z"
)

T = TypeVar("T")


class Stream:
    """One text. An ending that could be the start of a placeholder is held back."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self._held = ""
        self._passed = 0  # characters of the model's own text
        self._shifts = Shifts()
        self._tokens: list[tuple[int, Any]] = []

    def push(self, piece: str, last: bool) -> str:
        text, self._held = self._held + piece, ""

        def replace(match: re.Match[str]) -> str:
            if match["begun"] and not last:
                self._held = match[0]
                return ""
            if (value := self._values.get(f"<{match['name']}>")) is None:
                return match[0]
            self._shifts.add(self._passed + match.start(), len(match[0]), len(value))
            return value

        restored = _PLACEHOLDER.sub(replace, text)
        self._passed += len(text) - len(self._held)
        return restored

    def place(self, tokens: Iterable[tuple[int, T]]) -> list[tuple[int, T]]:
        """Gives tokens their offsets in the restored text. Those of held text are held with it."""
        waiting = [*self._tokens, *tokens]
        ready = sum(offset < self._passed for offset, _ in waiting) if self._held else len(waiting)
        self._tokens = waiting[ready:]
        return [(self._shifts.start(offset), token) for offset, token in waiting[:ready]]


class Choice:
    """One of a request's answers: its text, and the arguments of each of its calls."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.streams: dict[Hashable, Stream] = defaultdict(lambda: Stream(values))

    def whole(self, text: str) -> str:
        return Stream(self._values).push(text, last=True)

    def rest(self) -> dict[Any, str]:
        return {key: held for key, stream in self.streams.items() if (held := stream.push("", last=True))}
