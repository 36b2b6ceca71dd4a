"""A conversation as text, through the checkpoint's chat template. Where that knows no tools, they are explained."""

import hashlib
import inspect
import json
import re
from contextlib import suppress
from typing import Any

import jinja2

from specfleet_protocol.conversation import Conversation, Message, ToolCall
from specfleet_protocol.errors import RequestError, quoted
from specfleet_runtime.server.output.tool_formats import EXPLAINED, format_of

Turn = dict[str, Any]

INSTRUCTIONS = """You can call these functions:
{functions}

To call one or more, answer only with a list in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
If no function is needed, or you have its result, just answer."""


class ChatTemplate:
    def __init__(self, templates: Any) -> None:
        """`templates` is transformers' tokenizer. Some have a template of its own for tools."""
        self._templates = templates
        source = templates.chat_template or ""
        if isinstance(source, dict):
            source = source.get("tool_use") or source.get("default", "")
        known = format_of(source)
        self.tool_format = known or EXPLAINED
        self._knows_tools = known is not None
        self._writes_calls = self._knows_tools and "tool_calls" in source
        self._reserved = {"messages", "conversations", *inspect.signature(templates.apply_chat_template).parameters}
        with suppress(RequestError):  # compiles the template, so that the first request does not
            self.render(Conversation.from_fields({"messages": [{"role": "user", "content": ""}]}))

    def render(self, chat: Conversation) -> str:
        if not self._templates.chat_template:
            raise RequestError("This model has no chat template. Send a prompt to /v1/completions.", param="messages")
        if taken := chat.chat_template_kwargs.keys() & self._reserved:
            param = f"chat_template_kwargs.{min(taken)}"
            raise RequestError(f"{param!r} is not a variable that a request may set.", param=param)
        turns = list(map(self._turn, chat.messages))
        tools = [{"type": tool.type, "function": tool.function.model_dump(exclude={"strict"})} for tool in chat.tools]
        if not self._knows_tools:
            turns, tools = _explained(turns, tools), []
        try:
            return self._templates.apply_chat_template(
                turns,
                tools=tools or None,
                documents=chat.documents or None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.chat_template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            message = f"The model's chat template refused the messages: {quoted(str(error), 500)}"
            raise RequestError(message, param="messages") from None

    def _turn(self, message: Message) -> Turn:
        turn: Turn = {"role": "system" if message.role == "developer" else message.role, "content": message.content}
        if message.name is not None:
            turn["name"] = message.name
        if reasoning := message.reasoning or message.reasoning_content:
            turn["reasoning"] = turn["reasoning_content"] = reasoning
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._id(message.tool_call_id)
        if message.tool_calls and self._writes_calls:
            turn["tool_calls"] = list(map(self._call, message.tool_calls))
        elif message.tool_calls:
            turn["content"] += self.tool_format.write([call.function for call in message.tool_calls])
        return turn

    def _call(self, call: ToolCall) -> Turn:
        function = {"name": call.function.name, "arguments": call.function.arguments}
        return {"id": self._id(call.id), "type": call.type, "function": function}

    def _id(self, id: str) -> str:
        if self.tool_format.short_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", id):
            return hashlib.sha256(id.encode()).hexdigest()[:9]
        return id


def _explained(turns: list[Turn], tools: list[Turn]) -> list[Turn]:
    """The same with only the roles that every template has. Results that follow each other are one user's turn."""
    plain: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] != "tool":
            plain.append(turn)
            continue
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        if before and before["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, INSTRUCTIONS.format(functions=functions)])}, *plain]
