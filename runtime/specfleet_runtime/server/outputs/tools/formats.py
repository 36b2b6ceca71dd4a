"""How each family of models writes tool calls. The grammar, the parser and the chat template all follow one format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from specfleet_protocol.conversation import FunctionCall
from specfleet_runtime.server.outputs.tools.syntax import ArgumentSyntax, GemmaSyntax, JsonSyntax, XmlSyntax

SHORT_ID_LENGTH = 9
CALL_INDEX_PATTERN = "[0-9]{1,4}"


@dataclass(frozen=True)
class ToolFormat:
    """The fixed text around the calls of one turn. With two calls, it is laid out like this:

        start tag, before_calls, header, arguments, call_end, separator, header, arguments, call_end, after_calls

    In a header, NAME stands for the function's name, and INDEX for a number that the model counts up. Of several start
    tags or headers, the first is the usual one.
    """

    start_tags: tuple[str, ...]  # If the first is empty, calls need no tag, and can only begin a completion.
    before_calls: str = ""
    header_prefix: str = ""  # It begins every header, and starts a call even if the model forgets the start tag.
    headers: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    syntax: ArgumentSyntax = field(default_factory=JsonSyntax)
    call_end: str = "}"
    separator: str | None = ", "  # It is None if a turn holds only one call.
    after_calls: str = ""
    optional_ending: str = ""  # Some models write this after all the rest, and it must not force another call on them.
    # The ids that the template needs. A short one is nine letters and digits, and the model may write one itself.
    # An indexed one is `functions.NAME:INDEX`.
    call_ids: Literal["any", "short", "indexed"] = "any"

    @property
    def needs_start_tag(self) -> bool:
        return bool(self.start_tags[0])

    def headers_for(self, name: str) -> list[list[str]]:
        """Each header without `header_prefix`, as the fixed texts between which its INDEX stands."""
        return [[part.replace("NAME", name) for part in header.split("INDEX")] for header in self.headers]

    def header_starts(self, name: str) -> list[str]:
        return [self.header_prefix + parts[0] for parts in self.headers_for(name)]

    def render_calls(self, calls: Sequence[FunctionCall]) -> str:
        rendered = []
        for index, call in enumerate(calls):
            header = self.header_prefix + str(index).join(self.headers_for(call.name)[0])
            rendered.append(header + self.syntax.render(call.arguments) + self.call_end)
        separator = "\n" if self.separator is None else self.separator
        return self.start_tags[0] + self.before_calls + separator.join(rendered) + self.after_calls


HERMES = ToolFormat(
    ("<tool_call>",), before_calls="\n", call_end="}\n</tool_call>", separator="\n<tool_call>\n", optional_ending="\n"
)
# A model with no format of its own is told to use this one. A small model knows when to close a list, but it would
# repeat a tag for ever.
GENERIC = ToolFormat(("<tool_call>",), before_calls="[", after_calls="]</tool_call>")
# Granite 3.1 writes the second tag.
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), before_calls="[", after_calls="]")
PHI = ToolFormat(("<|tool_call|>",), before_calls="[", after_calls="]<|/tool_call|>")
MISTRAL = ToolFormat(("[TOOL_CALLS]",), before_calls="[", after_calls="]", call_ids="short")
MISTRAL_ARGS = ToolFormat(
    ("[TOOL_CALLS]",), headers=("NAME[ARGS]",), call_end="", separator="[TOOL_CALLS]", call_ids="short"
)

_LLAMA_HEADERS = ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": ')
LLAMA = ToolFormat(("", "<|python_tag|>"), headers=_LLAMA_HEADERS, separator=None)
LLAMA_4 = ToolFormat(
    ("", "<|python_start|>", "<|python_start|><|python_end|>"),
    headers=_LLAMA_HEADERS,
    separator="",
    optional_ending="<|python_end|>",
)

# DeepSeek's tags have full-width bars, and SentencePiece's sign for a space.
_DEEPSEEK_TAG = "<\N{FULLWIDTH VERTICAL LINE}tool▁{}\N{FULLWIDTH VERTICAL LINE}>".format
DEEPSEEK_V3 = ToolFormat(
    (_DEEPSEEK_TAG("calls▁begin"),),
    header_prefix=_DEEPSEEK_TAG("call▁begin"),
    headers=(f"function{_DEEPSEEK_TAG('sep')}NAME\n```json\n",),
    call_end=f"\n```{_DEEPSEEK_TAG('call▁end')}",
    separator="\n",
    after_calls=_DEEPSEEK_TAG("calls▁end"),
)
DEEPSEEK_V3_1 = ToolFormat(
    (_DEEPSEEK_TAG("calls▁begin"),),
    header_prefix=_DEEPSEEK_TAG("call▁begin"),
    headers=(f"NAME{_DEEPSEEK_TAG('sep')}",),
    call_end=_DEEPSEEK_TAG("call▁end"),
    separator="",
    after_calls=_DEEPSEEK_TAG("calls▁end"),
)
KIMI = ToolFormat(
    ("<|tool_calls_section_begin|>",),
    header_prefix="<|tool_call_begin|>",
    headers=("functions.NAME:INDEX<|tool_call_argument_begin|>",),
    call_end="<|tool_call_end|>",
    separator="",
    after_calls="<|tool_calls_section_end|>",
    call_ids="indexed",
)

GLM_4_5 = ToolFormat(
    ("<tool_call>",),
    headers=("NAME\n",),
    syntax=XmlSyntax("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", end="</tool_call>"),
    call_end="",
    separator="\n<tool_call>",
    optional_ending="\n",
)
GLM_4_7 = ToolFormat(
    ("<tool_call>",),
    headers=("NAME",),
    syntax=XmlSyntax("<arg_key>", "</arg_key><arg_value>", "</arg_value>", end="</tool_call>", line_break=""),
    call_end="",
    separator="<tool_call>",
)
MINIMAX = ToolFormat(
    ("<minimax:tool_call>",),
    before_calls="\n",
    headers=('<invoke name="NAME">\n',),
    syntax=XmlSyntax('<parameter name="', '">', "</parameter>", end="</invoke>"),
    call_end="\n",
    separator="",
    after_calls="</minimax:tool_call>",
    optional_ending="\n",
)
GEMMA_4 = ToolFormat(
    ("<|tool_call>",), headers=("call:NAME",), syntax=GemmaSyntax(), call_end="<tool_call|>", separator="<|tool_call>"
)
# gpt-oss has several ways to head a call, which `HarmonyParser` passes on as this one. The call ends the completion.
HARMONY = ToolFormat(
    ("<|channel|>commentary to=functions.",), headers=("NAME<|message|>",), call_end="", separator=None
)

# A rendered call has the first format whose pattern is found in it.
_CALL_PATTERNS = (
    (MISTRAL_ARGS, r"\[TOOL_CALLS\].*\[ARGS\]"),
    (MISTRAL, r'\[TOOL_CALLS\]\s*\[?\s*\{\s*"name"'),
    (HERMES, r'<tool_call>\s*\{\s*"name":[^{}]*"arguments"|<tool_call>\s*\{\s*"arguments":[^{}]*"name"'),
    (GRANITE, r'<\|tool_call\|>\s*\[\s*\{\s*"name"'),
    (GENERIC, r'<tool_call>\s*\[\s*\{\s*"name":[^{}]*"arguments"'),
    (LLAMA, r'(?:\s|<\|python_tag\|>)\{"name": "\w+", "parameters": ?\{"\w+": "'),
    (LLAMA_4, r'<\|python_end\|>\{"name": "\w+", "parameters": '),
    (DEEPSEEK_V3, rf"function{_DEEPSEEK_TAG('sep')}\w+\s*```json"),
    (DEEPSEEK_V3_1, rf"{_DEEPSEEK_TAG('call▁begin')}\w+{_DEEPSEEK_TAG('sep')}\{{"),
    (KIMI, r"<\|tool_call_begin\|>[^<]*<\|tool_call_argument_begin\|>"),
    (GLM_4_5, r"<tool_call>\w+\n<arg_key>"),
    (GLM_4_7, r"<tool_call>\w+<arg_key>"),
    (MINIMAX, r'<minimax:tool_call>\s*<invoke name="'),
    (GEMMA_4, r"<\|tool_call>call:\w+\{"),
    (HARMONY, r"to=functions\.\w+.*<\|message\|>\{.*<\|call\|>"),
)
_XML_CALL_PATTERN = re.compile(r"<(?P<tag>[\w:]+)>\s*<function=[^>]*>\s*<parameter=[^>]*>(?P<padding>\n?)")

# A template's source describes the first format whose keywords are all in it.
_TEMPLATE_KEYWORDS = (
    (MISTRAL_ARGS, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL, ("[TOOL_CALLS]",)),
    (GRANITE, ("<|tool_call|>", "<|start_of_role|>")),
    (HERMES, ("<tool_call>", '"name"', '"arguments"')),
    (LLAMA, ("ipython", '"parameters"')),
)


def format_of_call(rendered_call: str) -> ToolFormat | None:
    """Returns the format of a call that a chat template has rendered, or None if it is not a known one."""
    xml_call = _XML_CALL_PATTERN.search(rendered_call)
    if xml_call:
        return _xml_format(xml_call["tag"], xml_call["padding"])
    for tool_format, pattern in _CALL_PATTERNS:
        if re.search(pattern, rendered_call):
            return tool_format
    return None


def format_of_template(template_source: str) -> ToolFormat | None:
    """Returns the format that a chat template's source shows or describes, or None if it is not a known one."""
    unescaped = template_source.replace('\\"', '"').replace("\\n", "\n")
    shown_format = format_of_call(unescaped)
    if shown_format:
        return shown_format
    for tool_format, keywords in _TEMPLATE_KEYWORDS:
        if all(keyword in unescaped for keyword in keywords):
            return tool_format
    return None


def _xml_format(tag: str, padding: str) -> ToolFormat:
    """Qwen3-Coder and Qwen3.5 use this format, with the tag `tool_call`."""
    return ToolFormat(
        start_tags=(f"<{tag}>",),
        before_calls="\n",
        header_prefix="<function=",
        headers=("NAME>\n",),
        syntax=XmlSyntax("<parameter=", ">", "</parameter>", end="</function>", padding=padding),
        call_end=f"\n</{tag}>",
        separator=f"\n<{tag}>\n",
        optional_ending="\n",
    )
