"""Renders a conversation as text with the checkpoint's chat template."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2

from specfleet_protocol.conversation import Conversation
from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.request import FieldNames
from specfleet_runtime.server.inputs.custom_roles import check_custom_roles
from specfleet_runtime.server.inputs.template_detection import (
    REASONING_SWITCHES,
    detect_reasoning_tags,
    detect_tool_support,
    shows_definitions,
    shows_later_system_messages,
)
from specfleet_runtime.server.inputs.template_messages import MessageConverter, TemplateMessage
from specfleet_runtime.server.outputs.reasoning_parser import ReasoningBlock
from specfleet_runtime.server.outputs.tools.formats import HARMONY

_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss has three levels.
_DEFAULT_FIELD_NAMES = FieldNames()
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError)


class ChatTemplate:
    def __init__(self, hf_tokenizer: Any, trusts_request_templates: bool = False) -> None:
        """A request's own template only renders. Tool calls and reasoning keep the formats of the server's."""
        self._hf_tokenizer = hf_tokenizer
        self._trusts_request_templates = trusts_request_templates
        own_arguments = inspect.signature(hf_tokenizer.apply_chat_template).parameters
        self._reserved_variables = {"messages", "conversations", *own_arguments}

        source = hf_tokenizer.chat_template or ""
        if isinstance(source, dict):  # Some checkpoints have a separate template for tools.
            source = "\n".join(source.values())
        # Detection also compiles the template, so that the first request does not have to.
        self._reasoning_tags = detect_reasoning_tags(self._try_render, source, hf_tokenizer.get_added_vocab())
        self._tool_support = detect_tool_support(self._try_render, source)

        self._converter = MessageConverter(
            self._tool_support, shows_later_system_messages(self._try_render), shows_definitions(self._try_render)
        )
        self.tool_format = self._converter.tool_format

    def render(self, conversation: Conversation, names: FieldNames = _DEFAULT_FIELD_NAMES) -> str:
        if conversation.chat_template and not self._trusts_request_templates:
            message = "'chat_template' is not allowed, unless the server is started with --trust-request-chat-template."
            raise RequestError(message, param="chat_template")
        if not (conversation.chat_template or self._hf_tokenizer.chat_template):
            message = "This model has no chat template. Send a prompt to /v1/completions, or set --chat-template."
            raise RequestError(message, param=names.messages)
        reserved = conversation.chat_template_kwargs.keys() & self._reserved_variables
        if reserved:
            param = f"{names.chat_template_kwargs}.{min(reserved)}"
            raise RequestError(f"{param!r} is not a variable that a request may set.", param=param)
        if conversation.callable_tools:
            self._check_tool_format(names.tools)
        check_custom_roles(conversation, partial(self._render_prompt, names=names), names.messages)
        return self._render_prompt(conversation, names)

    def _render_prompt(self, conversation: Conversation, names: FieldNames) -> str:
        reasoning = self._reasoning_to_continue(conversation)
        if reasoning is None:
            return self._apply_template(conversation, names)

        # A template would close or drop unfinished reasoning, so that is appended to the prompt that began it.
        history = replace(
            conversation, messages=conversation.messages[:-1], add_generation_prompt=True, continue_final_message=False
        )
        prompt = self._apply_template(history, names)
        assert self._reasoning_tags
        if prompt.rstrip().endswith(self._reasoning_tags.open_prompt_endings):
            return prompt.rstrip() + reasoning
        return prompt + self._reasoning_tags.start_tag + self._reasoning_tags.label + reasoning

    def reasoning_block_after(self, conversation: Conversation, prompt_end: str) -> ReasoningBlock | None:
        """Returns the block that may follow a rendered prompt, or None if the content follows at once."""
        tags = self._reasoning_tags
        if tags is None:
            return None

        reasoning = self._reasoning_to_continue(conversation)
        if reasoning is not None:
            if tags.end_tag in reasoning:
                return None
            return ReasoningBlock(tags.start_tag, tags.end_tag, is_open=True, is_resumed=bool(reasoning.strip()))
        if conversation.continue_final_message and conversation.messages[-1].content.strip():
            return None

        if prompt_end.endswith(tags.end_tag) and self.tool_format is not HARMONY:
            return ReasoningBlock(tags.start_tag, tags.end_tag, is_closed=True)
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(tags.open_prompt_endings):
            return ReasoningBlock(tags.start_tag, tags.end_tag, is_open=True)
        if prompt_end.endswith(tags.end_tag):
            return None
        return ReasoningBlock(tags.start_tag, tags.end_tag, label=tags.label)

    def _reasoning_to_continue(self, conversation: Conversation) -> str | None:
        """Returns what follows the tag and label, if the message to continue begins with reasoning or has only that."""
        if self._reasoning_tags is None or not conversation.continue_final_message:
            return None
        message = conversation.messages[-1]
        if message.role != "assistant" or len(conversation.messages) == 1:
            return None

        content = message.content.lstrip()
        if content.startswith(self._reasoning_tags.start_tag):
            return content.removeprefix(self._reasoning_tags.start_tag).removeprefix(self._reasoning_tags.label)
        if content or message.tool_calls or not message.reasoning:
            return None
        return f"\n{message.reasoning}"

    def _check_tool_format(self, param: str) -> None:
        support = self._tool_support
        if support.tool_format is not None or not support.lists_tools:
            return
        example = support.rendered_call.strip()
        problem = f"writes a call as {quoted(example, 300)}" if example else "does not show how a call is written"
        raise RequestError(
            f"{param!r} is not supported with this model: its chat template has a tool format of its own, and "
            f"{problem}. The server can parse the formats of the families that it supports, and Hermes's.",
            param=param,
            code="unsupported_tool_format",
        )

    def _apply_template(self, conversation: Conversation, names: FieldNames) -> str:
        try:
            return self._render_messages(conversation, was_refused=False)
        except _TEMPLATE_ERRORS as error:
            problem = quoted(str(error), 500)

        # Some templates demand that the roles take turns, and some fail on schemas that agents often send.
        with suppress(*_TEMPLATE_ERRORS):
            return self._render_messages(conversation, was_refused=True)
        if conversation.chat_template:
            raise RequestError(f"'chat_template' failed: {problem}", param="chat_template")
        raise RequestError(f"The model's chat template refused the messages: {problem}", param=names.messages)

    def _render_messages(self, conversation: Conversation, was_refused: bool) -> str:
        messages, tools = self._converter.convert(conversation, was_refused)
        return self._hf_tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            documents=conversation.documents or None,
            chat_template=conversation.chat_template,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt and not conversation.continue_final_message,
            continue_final_message=conversation.continue_final_message,
            **self._reasoning_variables(conversation) | dict(conversation.chat_template_kwargs),
        )

    def _reasoning_variables(self, conversation: Conversation) -> dict[str, Any]:
        """Most templates have only a switch. A request's own `chat_template_kwargs` override these."""
        effort = conversation.reasoning_effort
        if effort is None:
            return {}
        if self.tool_format is HARMONY:
            return {"reasoning_effort": _HARMONY_EFFORTS.get(effort, effort)}
        return {"reasoning_effort": effort, **dict.fromkeys(REASONING_SWITCHES, effort != "none")}

    def _try_render(self, messages: list[TemplateMessage], **variables: Any) -> str:
        """Returns "" if the template refuses the messages, even after the system message that some templates demand."""
        system_message = {"role": "system", "content": "Be brief."}
        for attempt in (messages, [system_message, *messages]):
            with suppress(*_TEMPLATE_ERRORS):
                return self._hf_tokenizer.apply_chat_template(attempt, tokenize=False, **variables)
        return ""
