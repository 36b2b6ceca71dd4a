"""A message's content, which every API takes either as a string or as a list of parts."""

from collections.abc import Callable
from typing import Any

from specfleet_protocol.errors import quoted


def join_text_parts(content: Any, text_of_part: Callable[[Any], str | None], text_type: str) -> Any:
    """A validator that joins parts by line breaks, and refuses an image or any other part that is not text."""
    if not isinstance(content, list):
        return content

    texts = []
    for part in content:
        text = text_of_part(part)
        if text is not None:
            texts.append(text)
            continue
        part_type = part.get("type") if isinstance(part, dict) else None
        if isinstance(part_type, str) and part_type != text_type:
            raise ValueError(f"has a part of type {quoted(part_type)}, and only text is supported")
        raise ValueError(f'must have parts of the form {{"type": "{text_type}", "text": "..."}}')
    return "\n".join(texts)
