"""Splits a completion of gpt-oss into its reasoning, content and tool call, one token at a time.

In OpenAI's Harmony format a completion is a series of messages. The prompt has begun the first one's header:

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>CONTENT

A message on the channel `commentary` is for the user too, unless its header has a recipient, `to=functions.NAME`. Then
it is a call, and its body is the arguments. `structured_output/harmony_grammar.py` is the grammar of the same format.
"""

import re
from collections.abc import Mapping
from typing import Literal

from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock, ReasoningText
from specfleet_runtime.server.outputs.tools.formats import HARMONY

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
HARMONY_TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
REASONING_HEADER = f"{CHANNEL}analysis{MESSAGE}"

_RECIPIENT = re.compile(r" to=(?:functions\.)?(?P<name>[^\s<]+)")


class HarmonyParser:
    """It stands in for a `ReasoningParser`. A call goes on to the tool parser as content, in the format `HARMONY`."""

    end_tag = END

    def __init__(self, block: ReasoningBlock | None, added_token_ids: Mapping[str, int], has_tools: bool) -> None:
        """Without a `block`, the prompt ends inside the final message."""
        self.reasoning = ReasoningText(is_resumed=block is not None and block.is_resumed)
        self._tags_by_id = {added_token_ids[tag]: tag for tag in HARMONY_TAGS if tag in added_token_ids}
        self._has_tools = has_tools
        self._header = ""
        self._has_content = False
        self._separator = ""  # It goes before the next content, if that begins a further message.

        self._part: Literal["header", "reasoning", "content", "call"] = "header"
        if block is None:
            self._part = "content"
        elif block.is_open:
            self._part = "reasoning"

    @property
    def is_reasoning(self) -> bool:
        return self._part == "reasoning"

    def push(self, new_text: str, token_id: int | None) -> str:
        """Takes a token with its text, and returns the part of the text that is content or a call."""
        tag = "" if token_id is None else self._tags_by_id.get(token_id, "")
        new_text = new_text.removesuffix(tag)  # A special token has no text if the detokenizer skips it.
        if self._part == "header":
            return self._in_header(new_text, tag)

        content = self._in_body(new_text)
        if tag in (END, START, CHANNEL):
            self._part = "header"
            self._header = tag
        return content

    def flush(self) -> str:
        """A header that was cut off is neither reasoning nor content."""
        if self.is_reasoning:
            self.reasoning.flush()
        return ""

    def _in_header(self, new_text: str, tag: str) -> str:
        self._header += new_text + tag
        if tag == MESSAGE:
            return self._begin_message()

        # A model that was tuned to answer at once writes no header.
        starts_like_header = self._header.startswith((*HARMONY_TAGS, " to=")) or " to=".startswith(self._header)
        if starts_like_header:
            return ""
        self._part = "content"
        return self._header

    def _begin_message(self) -> str:
        recipient = _RECIPIENT.search(self._header)
        if recipient and self._has_tools:
            self._part = "call"
            return HARMONY.start_tags[0] + HARMONY.header_starts(recipient["name"])[0]

        # With no tools, a call can reach nobody, and so is only a thought.
        if recipient or f"{CHANNEL}analysis" in self._header:
            self._part = "reasoning"
            self.reasoning.append("\n")
        else:
            self._part = "content"
            self._separator = "\n" if self._has_content else ""
        return ""

    def _in_body(self, new_text: str) -> str:
        if self._part == "reasoning":
            self.reasoning.append(new_text)
            return ""
        if self._part == "call" or not new_text:
            return new_text

        content = self._separator + new_text
        self._separator = ""
        self._has_content = True
        return content
