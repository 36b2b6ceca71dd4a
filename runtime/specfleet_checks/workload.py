"""Reads the prompts of a benchmark or a training run from a file, and chooses among them evenly."""

import itertools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specfleet_checks import dataset_formats
from specfleet_checks.client import Messages
from specfleet_checks.dataset_formats.batch import is_completion_request
from specfleet_checks.dataset_formats.fine_tuning import is_message_list
from specfleet_checks.dataset_formats.records import BadRecord, Record, without
from specfleet_checks.files import BadPrompts, json_records, read_text

NO_CATEGORY = "uncategorised"
MAX_FILE_BYTES = 2**30  # The usual ShareGPT file has about 700 MB.
MAX_NAMED_FIELDS = 40

# These fields of a request shape its prompt.
PROMPT_OPTIONS = frozenset(
    [
        "tools",
        "documents",
        "chat_template_kwargs",
        "reasoning_effort",
        "add_generation_prompt",
        "continue_final_message",
    ]
)
# A benchmark also sends those that shape the form of the response. Its flags decide the rest.
BENCHMARK_OPTIONS = PROMPT_OPTIONS | {"tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"}

_CONTENT_FIELDS = ("messages", "turns", "prompt")
_KNOWN_FIELDS = {*_CONTENT_FIELDS, "system", "category", "options", "id", "question_id"}


@dataclass(frozen=True)
class Prompt:
    category: str
    content: str | Messages
    options: dict[str, Any] = field(default_factory=dict)  # More fields of the request, such as its tools.
    is_completion: bool = False  # The file says that this text must not go through a chat template.
    location: str = field(default="", compare=False)  # The file and the line, for error messages.


@dataclass
class Omissions:
    """What a file holds that will not be sent."""

    num_without_question: int = 0
    num_with_later_turns: int = 0
    fields: set[str] = field(default_factory=set)
    options: set[str] = field(default_factory=set)

    def report(self, path: Path, warn: Callable[[str], object]) -> None:
        if self.num_without_question:
            warn(f"{path}: conversations left out since they have no user's turn: {self.num_without_question:,}.")
        if self.num_with_later_turns:
            warn(f'{path}: prompts whose "turns" after the first are not sent: {self.num_with_later_turns:,}.')
        if self.fields:
            warn(f"{path}: these fields are not used: {_list_names(self.fields)}.")
        if self.options:
            warn(f"{path}: these fields of its requests are not used: {_list_names(self.options)}.")


def built_in() -> list[Prompt]:
    return read(Path(__file__).with_name("prompts.jsonl"))


def read(
    path: Path, warn: Callable[[str], object] = print, used_options: Collection[str] = BENCHMARK_OPTIONS
) -> list[Prompt]:
    """Calls `warn` for whatever the file holds that will not be sent."""
    prompts = []
    omissions = Omissions()
    for location, record in json_records(read_text(path, MAX_FILE_BYTES), path):
        try:
            prompt = _parse(record, omissions)
        except BadRecord as error:
            raise BadPrompts(f"{location}: {error}.") from None
        if prompt:
            unused_options = prompt.options.keys() - used_options
            omissions.options |= unused_options
            prompts.append(replace(prompt, options=without(prompt.options, unused_options), location=location))

    omissions.report(path, warn)
    if not prompts:
        raise BadPrompts(f"{path} holds no prompts.")
    return prompts


def spread(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    """Takes the first prompt of each category, then the second of each, and so on."""
    by_category: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_category.setdefault(prompt.category, []).append(prompt)
    rounds = itertools.zip_longest(*by_category.values())
    interleaved = [prompt for prompt in itertools.chain.from_iterable(rounds) if prompt]
    return interleaved[:limit]


def prompt_of(record: Record, omissions: Omissions) -> Prompt:
    """Takes a record that `dataset_formats.convert` has returned."""
    content_field, content = _content(record)
    omissions.fields.update(name for name in _CONTENT_FIELDS if name != content_field and record.get(name))
    if content_field == "turns" and len(record["turns"]) > 1:
        omissions.num_with_later_turns += 1

    if record.get("system"):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        content = [{"role": "system", "content": record["system"]}, *messages]

    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # This happens when a program has cut a text inside an emoji.
        raise BadRecord("the prompt has half of a character, an escape such as \\ud83d with no pair") from None

    options = record.get("options") or {}
    if not isinstance(options, dict):
        raise BadRecord('"options" must be an object')
    category = record.get("category")
    category = "" if category is None else " ".join(str(category).split())
    return Prompt(category or NO_CATEGORY, content, options)


def _parse(record: Any, omissions: Omissions) -> Prompt | None:
    if not isinstance(record, dict):
        raise BadRecord('expected an object with "prompt" or "messages"')
    record = {name: value for name, value in record.items() if value is not None}  # A table's export has every column.
    converted = dataset_formats.convert(record)
    if dataset_formats.lacks_question(record, converted):
        omissions.num_without_question += 1
        return None
    omissions.fields |= converted.keys() - _KNOWN_FIELDS
    return replace(prompt_of(converted, omissions), is_completion=is_completion_request(record))


def _content(record: Record) -> tuple[str, str | Messages]:
    """Returns the field that holds the prompt, and the prompt."""
    match record:
        case {"messages": messages} if messages and is_message_list(messages):
            return "messages", messages
        # Later turns follow from each server's own responses, so a peer would not get the same prompt.
        case {"turns": [str(text), *_]} if text.strip():
            return "turns", text
        case {"prompt": str(text)} if text.strip():
            return "prompt", text
    raise BadRecord(
        'expected an object with "turns" (a list of strings), "prompt" (a string) '
        'or "messages" (a list of objects with "role" and "content"), and not empty'
    )


def _list_names(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:MAX_NAMED_FIELDS])
    return listed if len(names) <= MAX_NAMED_FIELDS else f"{listed} and {len(names) - MAX_NAMED_FIELDS:,} more"
