"""Prompts for a benchmark: read from a file, and chosen evenly."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet_checks.client import Messages
from specfleet_checks.files import BadPrompts, json_records, read_text

NO_CATEGORY = "uncategorised"


@dataclass(frozen=True)
class Prompt:
    category: str
    content: str | Messages


def built_in() -> list[Prompt]:
    return read(Path(__file__).with_name("prompts.jsonl"))


def read(path: Path) -> list[Prompt]:
    prompts = [prompt_of(record, where) for where, record in json_records(read_text(path), path)]
    if not prompts:
        raise BadPrompts(f"{path} holds no prompts.")
    return prompts


def spread(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    """The first of each category, then the second of each, and so on."""
    categories: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    return [prompt for turn in itertools.zip_longest(*categories.values()) for prompt in turn if prompt][:limit]


def prompt_of(record: Any, where: str) -> Prompt:
    content: str | Messages
    match record:
        case {"messages": [*messages]} if messages and all(isinstance(m, dict) and "role" in m for m in messages):
            # A training set's conversation ends with the answer, which is ours to generate.
            content = messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
        # Later turns follow from each server's own answers, so they would not be the same prompt for a peer.
        case {"turns": [str(text), *_]} | {"prompt": str(text)} if text.strip():
            content = text
        case _:
            raise BadPrompts(
                f'{where}: expected an object with "turns" (a list of strings), "prompt" (a string) '
                'or "messages" (a list of objects with "role" and "content"), and not empty.'
            )
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # as when a program has cut a text inside an emoji
        raise BadPrompts(
            f"{where}: the prompt has half of a character, an escape such as \\ud83d with no pair."
        ) from None
    category = record.get("category")
    return Prompt(NO_CATEGORY if category is None else " ".join(str(category).split()) or NO_CATEGORY, content)
