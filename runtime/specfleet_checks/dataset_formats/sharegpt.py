"""ShareGPT's conversations, with LLaMA-Factory's turns for tools."""

import json
from collections import deque
from contextlib import suppress
from typing import Any

from specfleet_checks.dataset_formats.records import BadRecord, Record, make_call_id, parse_json, tool_call, without

_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "assistant"], "assistant"),
}
_RESULT_SPEAKERS = ("observation", "tool", "function", "function_response")


def is_conversation(record: Record) -> bool:
    return "conversations" in record


def convert(record: Record) -> Record:
    turns = record["conversations"]
    if not isinstance(turns, list):
        raise BadRecord('"conversations" must be a list of objects with "from" and "value"')
    if "messages" in record:
        raise BadRecord('it has both "conversations" and "messages". Keep one')

    history = _History()
    for number, turn in enumerate(turns, 1):
        match turn:
            case {"from": str(speaker), "value": str(text)}:
                history.add(speaker.lower(), text, number)
            case {"role": str(role)}:  # Some sets have OpenAI's keys.
                history.messages.append(turn | {"role": _ROLES.get(role, role)})
            case _:
                raise _bad_turn(number)
    return without(record, ["conversations"]) | {"messages": history.messages}


class _History:
    def __init__(self) -> None:
        self.messages: list[Record] = []
        self._open_call_ids: deque[str] = deque()
        self._num_calls = 0

    def add(self, speaker: str, text: str, turn_number: int) -> None:
        if speaker in _ROLES:
            self.messages.append({"role": _ROLES[speaker], "content": text})
        elif speaker == "function_call":
            self._add_calls(parse_json(text, "a function_call"))
        elif speaker in _RESULT_SPEAKERS and self._open_call_ids:
            for result in _split_results(text, len(self._open_call_ids)):
                self.messages.append({"role": "tool", "tool_call_id": self._open_call_ids.popleft(), "content": result})
        elif speaker in _RESULT_SPEAKERS and self.messages:
            self.messages.append({"role": "tool", "content": text})  # Some sets write the call in the assistant's text.
        else:
            raise _bad_turn(turn_number)

    def _add_calls(self, calls: Any) -> None:
        if self.messages and "tool_calls" not in self.messages[-1]:
            self._open_call_ids.clear()  # An earlier call that got no result must not take the next one.
        tool_calls = []
        for call in calls if calls and isinstance(calls, list) else [calls]:
            match call:
                case {"name": str(name), "arguments": arguments}:
                    self._num_calls += 1
                    tool_calls.append(tool_call(make_call_id(self._num_calls), name, arguments))
                case _:
                    raise BadRecord(
                        'a function_call must be a JSON object with "name" and "arguments", or a list of them'
                    )
        self._open_call_ids.extend(call["id"] for call in tool_calls)
        self.messages.append({"role": "assistant", "tool_calls": tool_calls})


def _split_results(text: str, num_open_calls: int) -> list[str]:
    """One turn answers parallel calls with a JSON list that has a result for each."""
    if num_open_calls > 1:
        with suppress(BadRecord):
            results = parse_json(text, "an observation")
            if isinstance(results, list) and len(results) == num_open_calls:
                return [one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in results]
    return [text]


def _bad_turn(number: int) -> BadRecord:
    return BadRecord(
        f'turn {number} of "conversations" needs a string "value", and a "from" of human, gpt, system, '
        "function_call, or observation after a function_call"
    )
