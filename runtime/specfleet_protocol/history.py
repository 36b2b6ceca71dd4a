"""Gathers a conversation from an API that sends a turn in several pieces, as Responses and Messages do."""

from dataclasses import replace
from typing import Literal

from specfleet_protocol.conversation import ChatMessage, FunctionCall
from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_MESSAGES, MAX_TOOLS


class HistoryBuilder:
    """A chat template wants one message for each turn, so consecutive pieces of one role are joined."""

    def __init__(self, param: str) -> None:
        """`param` is the field that holds the pieces."""
        self.messages: list[ChatMessage] = []
        self._param = param

    def add_text(self, role: Literal["system", "user", "assistant"], text: str) -> None:
        message = self._open_message(role)
        self.messages[-1] = replace(message, content=_join(message.content, text))

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._open_message("assistant")
            self.messages[-1] = replace(message, reasoning=_join(message.reasoning, text))

    def add_call(self, call: FunctionCall) -> None:
        message = self._open_message("assistant")
        if len(message.tool_calls) == MAX_TOOLS:
            raise RequestError(f"{self._param!r} has more than {MAX_TOOLS} tool calls in a turn.", param=self._param)
        self.messages[-1] = replace(message, tool_calls=[*message.tool_calls, call])

    def add_result(self, call_id: str, text: str) -> None:
        self._append(ChatMessage("tool", text, tool_call_id=call_id))

    def _open_message(self, role: Literal["system", "user", "assistant"]) -> ChatMessage:
        if not self.messages or self.messages[-1].role != role:
            self._append(ChatMessage(role))
        return self.messages[-1]

    def _append(self, message: ChatMessage) -> None:
        if len(self.messages) == MAX_MESSAGES:
            raise RequestError(f"{self._param!r} makes more than {MAX_MESSAGES} messages.", param=self._param)
        self.messages.append(message)


def _join(first: str, second: str) -> str:
    return f"{first}\n{second}" if first and second else first or second
