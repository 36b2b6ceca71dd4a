"""A conversation in no API's terms: its messages, its tools, and all else that a chat template is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any, Literal

from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_TOOLS

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_RENDERED_CHARACTERS = 2**25
JSON_INDENT = 4  # Templates indent JSON by up to this many spaces a level.
CHARACTERS_PER_VALUE = 8  # This stands for a number, or for the punctuation around a value.
STANDARD_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class FunctionCall:
    """A tool call that the assistant made in an earlier message."""

    name: str
    arguments: dict[str, Any]
    call_id: str = ""


@dataclass(frozen=True)
class ChatMessage:
    role: str  # It is one of `STANDARD_ROLES`, or the client's own.
    content: str = ""
    name: str | None = None  # The speaker, or the function whose result this is.
    reasoning: str = ""
    tool_calls: Sequence[FunctionCall] = ()
    tool_call_id: str | None = None  # The call whose result this is.


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON schema.
    strict: bool = False  # Whether a keyword that cannot be enforced is refused, instead of being passed over.


@dataclass(frozen=True)
class ToolPolicy:
    """Whether the model may or must call tools."""

    mode: Literal["none", "auto", "required"] = "none"
    forced_name: str | None = None  # With "required", the one tool that must be called.
    allows_parallel_calls: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[ChatMessage]
    tools: Sequence[ToolDefinition] = ()  # The prompt lists all of them, whatever the policy is.
    tool_policy: ToolPolicy = ToolPolicy()
    documents: Sequence[Mapping[str, str]] = ()
    chat_template: str | None = None  # Its Jinja takes the place of the server's, if the server trusts requests.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None  # "none" turns thinking off, and any other turns it on.
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # It leaves the last message open, instead of starting the assistant's.

    @property
    def callable_tools(self) -> Sequence[ToolDefinition]:
        """The tools that the completion may call."""
        policy = self.tool_policy
        if policy.mode == "none":
            return ()
        if policy.forced_name is not None:
            return [tool for tool in self.tools if tool.name == policy.forced_name]
        return self.tools

    @cached_property
    def rendered_size(self) -> int:
        """Roughly, the most characters that a chat template could write for the conversation."""
        entries = [*self.messages, *self.tools, *self.documents]
        size = sum(map(_written_size, entries)) + len(entries) * _written_size(self.chat_template_kwargs)
        return size + len(self.chat_template or "")

    def check(self, param: str) -> None:
        """A converter must call this, and name the field that holds its API's messages."""
        if not self.messages:
            raise RequestError(f"{param!r} has no content.", param=param)
        self._check_tools()
        self._check_rendered_size(param)

    def _check_tools(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"'tools' may have at most {MAX_TOOLS} functions.", param="tools")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise RequestError("'tools' has two functions of one name.", param="tools")
        if self.tool_policy.mode == "required" and not self.callable_tools:
            raise RequestError("'tool_choice' asks for a function that is not in 'tools'.", param="tool_choice")

    def _check_rendered_size(self, param: str) -> None:
        """Bounds what the template could write.

        A template is the checkpoint's own, and cannot be stopped part of the way. Two things let a small request make
        it write gigabytes: JSON that it indents, and a variable, such as `eos_token`, that it repeats for each message.
        """
        if self.rendered_size > MAX_RENDERED_CHARACTERS:
            raise RequestError(
                f"{param!r} could make the chat template write over {MAX_RENDERED_CHARACTERS} characters, with its "
                "JSON indented and 'chat_template_kwargs' repeated for each message.",
                param=param,
            )


def _written_size(value: Any, depth: int = 0) -> int:
    """Roughly, the characters of `value` as indented JSON."""
    size = CHARACTERS_PER_VALUE + JSON_INDENT * depth
    if isinstance(value, str):
        size += len(value)
    elif isinstance(value, dict):
        size += sum(len(name) + _written_size(member, depth + 1) for name, member in value.items())
    elif isinstance(value, (list, tuple)):
        size += sum(_written_size(member, depth + 1) for member in value)
    elif not isinstance(value, (int, float)) and is_dataclass(value):
        # The template lays out messages, tools and calls itself, so only the JSON that they contain is indented.
        return sum(_written_size(member) for member in vars(value).values() if member)
    return size
