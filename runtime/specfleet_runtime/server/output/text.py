"""Tokens to text, one token at a time, so that nothing depends on how many the engine accepted in a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer

INCOMPLETE = "\ufffd"  # what a decoder writes for bytes that are not, or not yet, a character
CONTEXT_TOKENS = 12


@dataclass(frozen=True)
class Echo:
    """A prompt that its answer is to begin with."""

    text: str
    offsets: list[int]  # of each token, in characters


class Detokenizer:
    """A token's text depends on its neighbours: on leading spaces, and on characters that span tokens.

    So it decodes a short window, which begins with tokens whose text has already been given out. The
    library's `DecodeStream` cannot give up what it holds when an answer ends in the middle of a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), skip_special: bool = True) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=skip_special)
        self._window = list(prompt[-CONTEXT_TOKENS:])
        self._settle(0)

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        complete = len(text.rstrip(INCOMPLETE))
        if len(self._window) - self._settled > 2 * CONTEXT_TOKENS:
            return self._skip_ahead(text, complete)
        piece = text[self._given : complete]
        if piece and complete == len(text):
            self._settle(self._settled)
        else:
            self._given += len(piece)
        return piece

    def flush(self) -> str:
        """What was held back as the start of a character that never ended."""
        return self._decode(self._window)[self._given :]

    def _settle(self, start: int) -> None:
        del self._window[:start]
        self._settled = len(self._window)
        self._given = len(self._decode(self._window))

    def _skip_ahead(self, text: str, complete: int) -> str:
        """Keeps the window short when no token ends on a whole character. Only three bytes can still change."""
        end = max(complete, len(text) - 3, self._given)
        piece = text[self._given : end]
        held = len(text) - end
        if self._decode(self._window[-CONTEXT_TOKENS:]).endswith(text[-held - 1 :]):
            self._settle(len(self._window) - CONTEXT_TOKENS)
            self._given -= held
            self._settled = 0
        else:
            self._given = end
        return piece


class StopStrings:
    """Passes text on, holding back any ending that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None
        self.rest = ""  # what followed it

    def push(self, piece: str, armed: bool = True) -> str:
        """A stop string that ends in a piece which is not `armed` is only text."""
        if not self._stops:
            return piece
        text, old = self._held + piece, len(self._held)
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops if armed)
        # The stop string that is completed first wins, as it would if the text came a character at a time.
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            end, start = min(found)
            self.found, self.rest, self._held = text[start:end], text[end:], ""
            return text[:start]
        safe = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _partial_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
