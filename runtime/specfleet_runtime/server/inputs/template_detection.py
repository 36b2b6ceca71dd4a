"""Detects a model's reasoning tags and tool format, by rendering small sample conversations with its chat template.

This runs once at start, and takes the place of vLLM's `--reasoning-parser` and `--tool-call-parser` flags.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from specfleet_runtime.server.outputs.harmony_parser import END, REASONING_HEADER
from specfleet_runtime.server.outputs.tools.formats import PHI, ToolFormat, format_of_call, format_of_template

# It takes messages and the template's variables, and returns "" if the template refuses them.
TryRender = Callable[..., str]

# No template contains these words, so they can be found in what it renders.
QUESTION = "SampleQuestion"
REASONING = "SampleReasoning"
CONTENT = "SampleContent"
FUNCTION = "sample_function"
ARGUMENT = "sample_argument"
INSTRUCTION = "SampleInstruction"

_USER = {"role": "user", "content": QUESTION}
_ANSWER = {"role": "assistant", "content": "Yes."}
_NEXT_USER = {"role": "user", "content": "Go on."}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": FUNCTION, "description": "A tool.", "parameters": _PARAMETERS}}

# Templates turn reasoning on and off with one of these variables. Samples are rendered with them unset, on and off.
REASONING_SWITCHES = ("enable_thinking", "thinking", "reasoning")
_REASONING_MODES: tuple[dict[str, bool], ...] = (
    {},
    dict.fromkeys(REASONING_SWITCHES, True),
    dict.fromkeys(REASONING_SWITCHES, False),
)

_ANY_TAG = r"<+[^<>\n]+>+|\[+[^\[\]\n]+\]+|◁[^◁▷\n]+▷"
_TAG_PAIR_SHAPES = (
    ("<NAME>", "</NAME>"),
    ("[NAME]", "[/NAME]"),
    ("◁NAME▷", "◁/NAME▷"),
    ("<|NAME|>", "<|/NAME|>"),
    ("<|begin_of_NAME|>", "<|end_of_NAME|>"),
    ("<|START_NAME|>", "<|END_NAME|>"),
)
_MENTIONS_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_USUAL_REASONING_TAG = re.compile(r"\W+(think|thinking|thought|reasoning)\W+", re.IGNORECASE)


@dataclass(frozen=True)
class ReasoningTags:
    start_tag: str
    end_tag: str
    # A prompt that ends with one of these, apart from white space, has opened a reasoning block.
    open_prompt_endings: tuple[str, ...]
    label: str = ""  # See `ReasoningBlock`.


# These families write reasoning as a message on a channel, which their templates show only before a tool call.
_CHANNEL_TAGS = (
    ReasoningTags(REASONING_HEADER, END, open_prompt_endings=(REASONING_HEADER,)),  # gpt-oss
    ReasoningTags("<|channel>", "<channel|>", open_prompt_endings=("<|channel>thought",), label="thought"),  # Gemma 4
)


@dataclass(frozen=True)
class ToolSupport:
    lists_tools: bool  # The template puts the definitions of the tools in the prompt.
    rendered_call: str  # This is how it renders the sample call in an earlier turn. It is empty if it renders none.
    tool_format: ToolFormat | None  # It is None if the template shows no calls, or shows them in an unknown format.
    takes_arguments_as_text: bool = False  # DeepSeek's templates want a call's arguments as JSON text.
    reads_tools_from_system_message: bool = False  # as JSON text, under the message's key `tools`
    result_role: str = "tool"
    marks_results: bool = True  # SmolLM3's template writes a result as if the user had said it.


def detect_tool_support(render: TryRender, source: str) -> ToolSupport:
    prompt = render([_USER], tools=[_TOOL], add_generation_prompt=True)
    lists_tools = FUNCTION in prompt or not prompt  # A template that fails on tools does read them.

    for as_text in (False, True):
        rendered_call = _after_question(render([_USER, _calling_message(as_text)], tools=[_TOOL]))
        if ARGUMENT in rendered_call:
            return ToolSupport(lists_tools, rendered_call, format_of_call(rendered_call), as_text)

    # Phi-4-mini's template shows nothing but this of the format that the model was trained on.
    if f"<|tool|>{FUNCTION}" in render([{"role": "system", "content": "", "tools": FUNCTION}, _USER]):
        return ToolSupport(False, "", PHI, reads_tools_from_system_message=True, result_role="tool_response")

    # A template that renders no calls may still describe their format, in its instructions to the model.
    tool_format = format_of_template(source) if lists_tools else None
    as_result, as_user = (render([_USER, _ANSWER, {"role": role, "content": CONTENT}]) for role in ("tool", "user"))
    return ToolSupport(lists_tools, rendered_call="", tool_format=tool_format, marks_results=as_result != as_user)


def shows_definitions(render: TryRender) -> bool:
    """Whether the prompt has what a tool's parameters refer to. It has if the template writes a schema as JSON."""
    definitions = {"Key": {"type": "string", "enum": [ARGUMENT]}}
    parameters = {"type": "object", "properties": {"key": {"$ref": "#/$defs/Key"}}, "$defs": definitions}
    tool = {"type": "function", "function": {"name": FUNCTION, "description": "A tool.", "parameters": parameters}}
    return ARGUMENT in render([_USER], tools=[tool], add_generation_prompt=True)


def shows_later_system_messages(render: TryRender) -> bool:
    """Some templates drop or refuse every system message but the first. Some refuse that too, and nothing helps."""
    first = {"role": "system", "content": CONTENT}
    later = {"role": "system", "content": INSTRUCTION}
    if CONTENT not in render([first, _USER]):
        return True
    samples = [render([first, later, _USER]), render([first, _USER, _ANSWER, later, _NEXT_USER])]
    return all(CONTENT in text and INSTRUCTION in text for text in samples)


def detect_reasoning_tags(render: TryRender, source: str, added_tokens: Iterable[str]) -> ReasoningTags | None:
    """Returns None for a model that does not reason."""
    for channel_tags in _CHANNEL_TAGS:
        if channel_tags.start_tag in source and channel_tags.end_tag in source:
            return channel_tags

    prompts = [render([_USER], add_generation_prompt=True, **mode) for mode in _REASONING_MODES]
    tags = _tags_around_earlier_reasoning(render)
    if tags is None:
        known_text = " ".join([source, *added_tokens])
        for candidate in _candidate_tag_pairs(source):
            if _are_reasoning_tags(candidate, render, prompts, known_text):
                tags = candidate
                break
        else:
            return None

    start_tag, end_tag = tags
    open_prompt_endings = {start_tag}
    for prompt in prompts:
        # Some templates also write the first words of the reasoning.
        _, found_tag, first_words = _after_question(prompt).rpartition(start_tag)
        if found_tag and end_tag not in first_words:
            open_prompt_endings.add((start_tag + first_words).rstrip())
    return ReasoningTags(start_tag, end_tag, tuple(open_prompt_endings))


def _calling_message(arguments_as_text: bool) -> dict[str, object]:
    arguments = {"key": ARGUMENT}
    function = {"name": FUNCTION, "arguments": json.dumps(arguments) if arguments_as_text else arguments}
    # Mistral's templates demand an id of nine characters.
    call = {"id": "samplecid", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _tags_around_earlier_reasoning(render: TryRender) -> tuple[str, str] | None:
    """Returns what the template puts around the reasoning of an earlier turn, if it renders that at all."""
    message = {"role": "assistant", "content": CONTENT, "reasoning_content": REASONING, "reasoning": REASONING}
    for mode in _REASONING_MODES:
        text = _after_question(render([_USER, message], **mode))
        match = re.match(rf"(.*\S)\s*{REASONING}\s*(\S.*?)\s*{CONTENT}", text, re.DOTALL)
        if not match:
            continue

        # Where no tag is next to the reasoning, the nearest line serves as one.
        before, between = match.groups()
        start_match = re.search(rf"(?:{_ANY_TAG})\Z", before)
        end_match = re.match(_ANY_TAG, between)
        start_tag = start_match[0] if start_match else before.splitlines()[-1]
        end_tag = end_match[0] if end_match else between.splitlines()[0]
        also_ends_user_turn = text.lstrip().startswith(end_tag)
        if not also_ends_user_turn:
            return start_tag, end_tag
    return None


def _candidate_tag_pairs(source: str) -> list[tuple[str, str]]:
    """Returns each pair of which the template mentions either tag. Those named after reasoning come first."""
    pairs = set()
    for start_shape, end_shape in _TAG_PAIR_SHAPES:
        for shape in (start_shape, end_shape):
            pattern = re.escape(shape).replace("NAME", r"([A-Za-z][\w:-]*)")
            for name in re.findall(pattern, source):
                pairs.add((start_shape.replace("NAME", name), end_shape.replace("NAME", name)))
    return sorted(pairs, key=lambda pair: (not _MENTIONS_REASONING.search(pair[0]), pair))


def _are_reasoning_tags(tags: tuple[str, str], render: TryRender, prompts: list[str], known_text: str) -> bool:
    """`known_text` is the template's source and the added tokens."""
    start_tag, end_tag = tags

    # The tags are named after reasoning, and the template shows both of them to the model.
    plain_history = render([_USER, {"role": "assistant", "content": CONTENT}, _NEXT_USER])
    shows_both = any(start_tag in text and end_tag in text for text in [*prompts, plain_history])
    if _MENTIONS_REASONING.search(start_tag) and shows_both:
        return True

    # The template drops what stands between them in an earlier turn.
    tagged_message = {"role": "assistant", "content": f"{start_tag}{REASONING}{end_tag}{CONTENT}"}
    history = render([_USER, tagged_message, _NEXT_USER])
    if CONTENT in history and REASONING not in history:
        return True

    # The template ends a prompt with the start tag, or with an empty block.
    prompt_ends = ["".join(_after_question(prompt).split()) for prompt in prompts]
    if not any(prompt_end.endswith((start_tag, start_tag + end_tag)) for prompt_end in prompt_ends):
        return False
    if _USUAL_REASONING_TAG.fullmatch(start_tag):
        return True
    # Other tags end a prompt too. But a role's header also stands before every earlier turn of that role, and a switch
    # such as <think_off> has no end tag.
    return start_tag not in plain_history and end_tag in known_text


def _after_question(text: str) -> str:
    return text.partition(QUESTION)[2]
