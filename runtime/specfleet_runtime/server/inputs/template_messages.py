"""Converts a conversation's messages into the dictionaries that one chat template can render.

Templates differ in what they take, and silently drop much of the rest. A template that does not support tools still
gets them: a system message lists the tools and shows how to call them, and calls and results become ordinary text.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from specfleet_protocol.conversation import ChatMessage, Conversation, FunctionCall, ToolDefinition
from specfleet_runtime.server.inputs.plain_schemas import plain_parameters
from specfleet_runtime.server.inputs.template_detection import ToolSupport
from specfleet_runtime.server.outputs.tools.formats import GENERIC, HARMONY, SHORT_ID_LENGTH

TemplateMessage = dict[str, Any]  # A message as a template receives it.
TemplateTool = dict[str, Any]

TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one or more, answer only {how} this form:
{example}
If no function is needed, or you have its result, just answer."""

# It stands between a tool's result and the user's next message, for a template that demands a reply there.
ACKNOWLEDGEMENT = ChatMessage("assistant", "Noted.")

_EXAMPLE_CALL = FunctionCall(name="function_name", arguments={"parameter": "value"})
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")


class MessageConverter:
    def __init__(self, tool_support: ToolSupport, shows_later_system_messages: bool, shows_definitions: bool) -> None:
        self.tool_format = tool_support.tool_format or GENERIC
        self._support = tool_support
        self._shows_later_system_messages = shows_later_system_messages
        self._needs_plain_schemas = tool_support.lists_tools and not shows_definitions
        self._supports_tools = tool_support.lists_tools or tool_support.tool_format is not None
        self._renders_calls = self._supports_tools and bool(tool_support.rendered_call)

    def convert(
        self, conversation: Conversation, was_refused: bool
    ) -> tuple[list[TemplateMessage], list[TemplateTool]]:
        """Returns the template's variables `messages` and `tools`.

        `was_refused` is for a second try, in which the roles take turns and the tools' schemas are plain.
        """
        history = list(conversation.messages)
        if not self._shows_later_system_messages:
            history = _join_system_messages(history)
        if was_refused:
            history = _with_alternating_roles(history, acknowledges_results=self._supports_tools)
        if self._renders_calls and self.tool_format.separator is None:
            history = _one_call_per_message(history)
        if self.tool_format.call_ids == "indexed":
            history = _with_indexed_call_ids(history)

        messages = list(map(self._convert_message, history))
        if not (self._supports_tools and self._support.marks_results):
            messages = _tool_results_as_user_messages(messages)

        tools = [self._convert_tool(tool, was_refused) for tool in conversation.tools]
        if not tools or self._support.lists_tools:
            return messages, tools
        return self._with_tools_in_system_message(messages, tools), []

    def _convert_message(self, message: ChatMessage) -> TemplateMessage:
        role = self._support.result_role if message.role == "tool" else message.role
        converted: TemplateMessage = {"role": role, "content": message.content}
        if message.name is not None:
            converted["name"] = message.name
        if message.reasoning:  # Templates read it under either name.
            converted["reasoning"] = message.reasoning
            converted["reasoning_content"] = message.reasoning
        if message.tool_call_id is not None:
            converted["tool_call_id"] = self._convert_call_id(message.tool_call_id)
        if message.tool_calls:
            converted |= self._calling_fields(message)
        return converted

    def _calling_fields(self, message: ChatMessage) -> TemplateMessage:
        if not self._renders_calls:
            return {"content": message.content + self.tool_format.render_calls(message.tool_calls)}

        fields: TemplateMessage = {"tool_calls": list(map(self._convert_call, message.tool_calls))}
        if self.tool_format is HARMONY and message.reasoning:
            # Its template takes a third name for the reasoning before a call, and refuses content beside that.
            fields["thinking"] = "\n".join(filter(None, [message.reasoning, message.content]))
            fields["content"] = ""
        return fields

    def _convert_call(self, call: FunctionCall) -> dict[str, Any]:
        as_text = self._support.takes_arguments_as_text
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._convert_call_id(call.call_id), "type": "function", "function": function}

    def _convert_call_id(self, call_id: str) -> str:
        if self.tool_format.call_ids == "short" and not _SHORT_ID.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]
        return call_id

    def _convert_tool(self, tool: ToolDefinition, was_refused: bool) -> TemplateTool:
        is_plain = self._needs_plain_schemas or was_refused
        parameters = plain_parameters(tool.parameters) if is_plain else tool.parameters
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _with_tools_in_system_message(
        self, messages: list[TemplateMessage], tools: list[TemplateTool]
    ) -> list[TemplateMessage]:
        has_system_message = messages[0]["role"] == "system"
        others = messages[1:] if has_system_message else messages
        content = messages[0]["content"] if has_system_message else ""
        functions = [tool["function"] for tool in tools]
        if self._support.reads_tools_from_system_message:
            return [{"role": "system", "content": content, "tools": json.dumps(functions, ensure_ascii=False)}, *others]

        instructions = TOOL_INSTRUCTIONS.format(
            functions="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
            how="with a list in" if self.tool_format.before_calls == "[" else "in",
            example=self.tool_format.render_calls([_EXAMPLE_CALL]),
        )
        content = f"{content}\n\n{instructions}" if has_system_message else instructions
        return [{"role": "system", "content": content}, *others]


def _with_alternating_roles(messages: list[ChatMessage], acknowledges_results: bool) -> list[ChatMessage]:
    """Leaves out earlier answers that say nothing, and makes one message of each run of a role's texts."""
    earlier = [one for one in messages[:-1] if one.role != "assistant" or one.content or one.tool_calls]
    converted: list[ChatMessage] = []
    for role, group in groupby([*earlier, messages[-1]], key=lambda message: message.role):
        run = list(group)
        if acknowledges_results and role == "user" and converted and converted[-1].role == "tool":
            converted.append(ACKNOWLEDGEMENT)
        if role in ("user", "assistant"):
            content = "\n".join(message.content for message in run if message.content)
            calls = [call for message in run for call in message.tool_calls]
            run = [replace(run[-1], content=content, tool_calls=calls)]
        converted += run
    return converted


def _join_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Makes one first message of them all."""
    system_messages = [message for message in messages if message.role == "system"]
    if not system_messages:
        return messages
    joined = replace(system_messages[0], content="\n\n".join(message.content for message in system_messages))
    return [joined, *(message for message in messages if message.role != "system")]


def _one_call_per_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Gives each of a message's calls a message of its own, which that call's result follows."""
    converted: list[ChatMessage] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.tool_calls) < 2:
            converted.append(message)
            continue

        results = []
        while position < len(messages) and messages[position].role == "tool":
            results.append(messages[position])
            position += 1
        converted += _interleave_calls_and_results(message, results)
    return converted


def _interleave_calls_and_results(message: ChatMessage, results: Sequence[ChatMessage]) -> list[ChatMessage]:
    """A result belongs to the call whose id it has. Those that have no call's id go to the other calls in order."""
    calls = message.tool_calls
    result_by_call: dict[int, ChatMessage] = {}
    unmatched = []
    for result in results:
        matching = (index for index, call in enumerate(calls) if call.call_id == result.tool_call_id)
        call_index = next((index for index in matching if index not in result_by_call), None)
        if call_index is None:
            unmatched.append(result)
        else:
            result_by_call[call_index] = result

    interleaved = []
    for index, call in enumerate(calls):
        interleaved.append(replace(message if index == 0 else ChatMessage("assistant"), tool_calls=[call]))
        if index in result_by_call:
            interleaved.append(result_by_call[index])
        elif unmatched:
            interleaved.append(unmatched.pop(0))
    return interleaved + unmatched


def _with_indexed_call_ids(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Kimi's template writes a call's id where the model expects the function's name and the count of calls so far."""
    new_ids: dict[str | None, str] = {}
    num_calls = 0
    converted = []
    for message in messages:
        calls = []
        for call in message.tool_calls:
            new_ids[call.call_id] = f"functions.{call.name}:{num_calls}"
            calls.append(replace(call, call_id=new_ids[call.call_id]))
            num_calls += 1
        tool_call_id = new_ids.get(message.tool_call_id, message.tool_call_id)
        converted.append(replace(message, tool_calls=calls, tool_call_id=tool_call_id))
    return converted


def _tool_results_as_user_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Leaves only the roles that every template has.

    A result is joined with the result or the user's message after it, since some templates demand that roles alternate.
    """
    runs: list[list[TemplateMessage]] = []
    previous_role = None
    for message in messages:
        role = message["role"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if previous_role == "tool" and message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        previous_role = role
    return [run[0] | {"content": "\n".join(message["content"] for message in run)} for run in runs]
