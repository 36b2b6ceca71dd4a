"""Gathers a conversation from an API that sends a turn in several pieces, as Responses and Messages do."""

from dataclasses import dataclass, field
from typing import Literal

from specfleet_protocol.conversation import ChatMessage, FunctionCall
from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_MESSAGES, MAX_TOOLS


@dataclass
class _Turn:
    role: Literal["system", "user", "assistant", "tool"]
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[FunctionCall] = field(default_factory=list)
    tool_call_id: str | None = None

    def to_message(self) -> ChatMessage:
        return ChatMessage(
            role=self.role,
            content="\n".join(filter(None, self.texts)),
            reasoning="\n".join(self.thoughts),
            tool_calls=self.calls or (),
            tool_call_id=self.tool_call_id,
        )


class HistoryBuilder:
    """A chat template wants one message for each turn, so consecutive pieces of one role are joined."""

    def __init__(self, param: str) -> None:
        """`param` is the field that holds the pieces."""
        self._turns: list[_Turn] = []
        self._param = param

    def add_text(self, role: Literal["system", "user", "assistant"], text: str) -> None:
        self._open_turn(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._open_turn("assistant").thoughts.append(text)

    def add_call(self, call: FunctionCall) -> None:
        calls = self._open_turn("assistant").calls
        if len(calls) == MAX_TOOLS:
            raise RequestError(f"{self._param!r} has more than {MAX_TOOLS} tool calls in a turn.", param=self._param)
        calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._append(_Turn("tool", [text], tool_call_id=call_id))

    def to_messages(self) -> list[ChatMessage]:
        return [turn.to_message() for turn in self._turns]

    def _open_turn(self, role: Literal["system", "user", "assistant"]) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._append(_Turn(role))
        return self._turns[-1]

    def _append(self, turn: _Turn) -> None:
        if len(self._turns) == MAX_MESSAGES:
            raise RequestError(f"{self._param!r} makes more than {MAX_MESSAGES} messages.", param=self._param)
        self._turns.append(turn)
