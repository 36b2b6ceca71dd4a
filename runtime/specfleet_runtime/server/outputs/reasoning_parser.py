"""Splits a completion into the model's reasoning and the content that follows it, one token at a time."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from specfleet_runtime.server.outputs.stop_checker import StopChecker

# The white space that may stand before and after a reasoning block. It is part of neither reasoning nor content.
GAP = re.compile(r"\n\n?| ")


@dataclass(frozen=True)
class ReasoningBlock:
    """The block, such as `<think>...</think>`, that a completion may begin with."""

    start_tag: str
    end_tag: str
    is_open: bool = False  # The prompt already has the start tag.
    is_resumed: bool = False  # The prompt also has some of the reasoning.
    is_closed: bool = False  # The prompt ends with the end tag, so only the gap after it is still to come.
    label: str = ""  # The model writes this after the start tag, and it is no part of the reasoning.


class ReasoningText:
    """Gathers the reasoning. White space is held back until a word follows it, so that there is none at either end."""

    def __init__(self, is_resumed: bool) -> None:
        self.pending = ""
        self._held_space = ""
        self._has_words = is_resumed

    def append(self, text: str) -> None:
        if not self._has_words:
            text = text.lstrip()
        words = text.rstrip()
        if words:
            self.pending += self._held_space + words
            self._held_space = ""
            self._has_words = True
        self._held_space += text[len(words) :]

    def flush(self) -> None:
        """Reasoning that is cut off keeps its last white space, so that it can be continued."""
        self.pending += self._held_space
        self._held_space = ""

    def pop(self) -> str:
        text = self.pending
        self.pending = ""
        return text


class ReasoningParser:
    """A state machine that goes from before the block, through it and the gap after it, to the content.

    A tag that the vocabulary has as an added token counts only as that token. Any other tag is found in the text.
    `structured_output/reasoning_grammar.py` must end the block exactly where this parser does.
    """

    def __init__(self, block: ReasoningBlock, added_token_ids: Mapping[str, int]) -> None:
        self.end_tag = block.end_tag
        self.is_reasoning = block.is_open
        self.reasoning = ReasoningText(block.is_resumed)
        self._block = block
        self._start_token_id = added_token_ids.get(block.start_tag)
        self._end_token_id = added_token_ids.get(block.end_tag)
        self._end_tag_checker = StopChecker([block.end_tag] if self._end_token_id is None else [])
        self._state: Callable[[str, int | None], str] = self._in_block if block.is_resumed else self._before_block
        if block.is_closed:
            self._state = self._after_block
        self._held_text = ""

    def push(self, new_text: str, token_id: int | None) -> str:
        """Takes a token with its text, and returns the part of the text that is content."""
        return self._state(new_text, token_id)

    def flush(self) -> str:
        """Releases what was held back when the completion ends, and returns the part of it that is content."""
        held_text = self._held_text
        self._held_text = ""
        if not self.is_reasoning:
            return held_text if self._state == self._before_block else ""
        self.reasoning.append(held_text + self._end_tag_checker.flush())
        self.reasoning.flush()
        return ""

    def _before_block(self, new_text: str, token_id: int | None) -> str:
        """Waits for the start tag. Some models repeat it although the prompt already has it."""
        start_tag = self._block.start_tag
        text = self._held_text + new_text
        after_gap = _strip_gap(text)
        if self._start_token_id is None:
            has_started = after_gap.startswith(start_tag)
            may_start = start_tag.startswith(after_gap)
        else:
            # A special token has no text if the detokenizer skips it.
            has_started = token_id == self._start_token_id and after_gap in ("", start_tag)
            may_start = not after_gap and token_id != self._end_token_id
        if may_start and not has_started:
            self._held_text = text
            return ""

        self._held_text = ""
        if has_started:
            self.is_reasoning = True
            self._state = self._in_label
            text = after_gap.removeprefix(start_tag)
        else:
            self._state = self._in_block if self.is_reasoning else self._in_content
        return self._state(text, token_id)

    def _in_label(self, new_text: str, token_id: int | None) -> str:
        label = self._block.label
        text = self._held_text + new_text
        is_end_token = token_id is not None and token_id == self._end_token_id
        if len(text) < len(label) and label.startswith(text) and not is_end_token:
            self._held_text = text
            return ""

        self._held_text = ""
        self._state = self._in_block
        return self._in_block(text.removeprefix(label), token_id)

    def _in_block(self, new_text: str, token_id: int | None) -> str:
        is_end_token = token_id is not None and token_id == self._end_token_id
        if is_end_token:
            new_text = new_text.removesuffix(self.end_tag)
        self.reasoning.append(self._end_tag_checker.push(new_text))
        if not is_end_token and not self._end_tag_checker.matched:
            return ""

        self.is_reasoning = False
        self._state = self._after_block
        return self._after_block(self._end_tag_checker.text_after_match, token_id)

    def _after_block(self, new_text: str, token_id: int | None) -> str:
        text = self._held_text + new_text
        if text in ("", "\n"):  # The gap may still grow.
            self._held_text = text
            return ""
        self._held_text = ""
        self._state = self._in_content
        return _strip_gap(text)

    def _in_content(self, new_text: str, token_id: int | None) -> str:
        return new_text


def _strip_gap(text: str) -> str:
    gap = GAP.match(text)
    return text[gap.end() :] if gap else text
