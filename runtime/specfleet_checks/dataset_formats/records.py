"""What the converters of all formats share."""

import json
from collections.abc import Collection
from typing import Any

Record = dict[str, Any]


class BadRecord(ValueError):
    """The message names the cause, and quotes no prompt. The caller adds the place."""


def without(record: Record, names: Collection[str]) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadRecord(f"{what} is not JSON") from None


def make_call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template wants nine letters or digits.


def tool_call(call_id: str, name: str, arguments: Any) -> Record:
    encoded = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": encoded}}
