"""How each family of models writes tool calls. A format drives the grammar, the parser and rewritten history alike."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from specfleet_protocol.conversation import CalledFunction


@dataclass(frozen=True)
class ToolFormat:
    """Calls are: an opening, `before`, then for each a head, its arguments and `tail`, and last `after`."""

    openings: tuple[str, ...]  # the first is the usual one; if that is empty, calls can only begin an answer
    before: str = ""
    heads: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    tail: str = "}"
    between: str | None = ", "  # None where a turn holds one call
    after: str = ""
    short_ids: bool = False  # the template takes only ids of nine letters and digits, and the model may write one

    def heads_of(self, name: str) -> list[str]:
        return [head.replace("NAME", name) for head in self.heads]

    def write(self, calls: Sequence[CalledFunction]) -> str:
        written = [self.heads_of(c.name)[0] + json.dumps(c.arguments, ensure_ascii=False) + self.tail for c in calls]
        return self.openings[0] + self.before + (self.between or "\n").join(written) + self.after


HERMES = ToolFormat(("<tool_call>",), before="\n", tail="}\n</tool_call>", between="\n<tool_call>\n")
# For a model that has no way of its own. A small one knows when to close a list, but would repeat a tag for ever.
EXPLAINED = ToolFormat(("<tool_call>",), before="[", after="]</tool_call>")
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), before="[", after="]")  # 3.1 writes the second
MISTRAL = ToolFormat(("[TOOL_CALLS]",), before="[", after="]", short_ids=True)
MISTRAL_ARGS = ToolFormat(("[TOOL_CALLS]",), heads=("NAME[ARGS]",), tail="", between="[TOOL_CALLS]", short_ids=True)
LLAMA = ToolFormat(
    ("", "<|python_tag|>"),
    heads=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
    between=None,
)

_SIGNS = (  # the first whose words are all in a template
    (MISTRAL_ARGS, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL, ("[TOOL_CALLS]",)),
    (GRANITE, ("<|tool_call|>", "<|start_of_role|>")),
    (HERMES, ("<tool_call>", '"name')),
    (LLAMA, ("ipython", '"parameters"')),
)


def format_of(template: str) -> ToolFormat | None:
    """None if the template knows no tools, or writes calls in some other way."""
    source = template.replace('\\"', '"')
    return next((format for format, words in _SIGNS if all(word in source for word in words)), None)
