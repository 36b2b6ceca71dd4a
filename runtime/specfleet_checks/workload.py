"""Prompts for a benchmark: read from a file, and chosen evenly."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet_checks.client import Messages

NO_CATEGORY = "uncategorised"


class BadPrompts(Exception):
    pass


@dataclass(frozen=True)
class Prompt:
    category: str
    content: str | Messages


def built_in() -> list[Prompt]:
    return read(Path(__file__).with_name("prompts.jsonl"))


def read(path: Path) -> list[Prompt]:
    """Takes JSON Lines, and also indented objects or one array, which is how editors and `jq` save them."""
    data = path.read_bytes()
    try:
        prompts = [
            _prompt(record, f"{path}, {where}") for where, record in _records(data.decode(json.detect_encoding(data)))
        ]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadPrompts(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BadPrompts(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg})."
        ) from None
    if not prompts:
        raise BadPrompts(f"{path} holds no prompts.")
    return prompts


def spread(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    """The first of each category, then the second of each, and so on."""
    categories: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    return [prompt for turn in itertools.zip_longest(*categories.values()) for prompt in turn if prompt][:limit]


def _records(text: str) -> Iterator[tuple[str, Any]]:
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")  # joined files have a byte-order mark each
    start, end, line = 0, 0, 1
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        value, end = decoder.raw_decode(text, start := found.start())
        if isinstance(value, list):
            yield from ((f"item {number} of the array on line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(record: Any, where: str) -> Prompt:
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
    category = record.get("category")
    return Prompt(NO_CATEGORY if category is None else " ".join(str(category).split()) or NO_CATEGORY, content)
