"""Says which fields of the spec differ between two revisions, for events, status and the plugin.

A pod template may hold anything, such as a password in an environment variable or an argument. A collector's URL may
hold a token, and a chat template a system prompt. Such fields are compared by digest, and a message names them without
their values.
"""

import json
from collections.abc import Iterator
from typing import Any

from specfleet_operator.revisions import ResolvedRevision, digest, revision_fields

SENSITIVE_PREFIXES = ("podTemplate", "telemetry.otlpEndpoint", "model.chatTemplate")
MAX_CHANGES = 6
MAX_PATH_LENGTH = 100
MAX_VALUE_LENGTH = 60
UNSET = "unset"


def _is_sensitive(path: str) -> bool:
    return path.startswith(SENSITIVE_PREFIXES)


def _item_labels(items: list[dict[str, Any]], path: str) -> list[str]:
    """Containers, variables and volumes are identified by name, as in a strategic merge. Other items go by index."""
    names = [str(item["name"]) for item in items if "name" in item]
    if path.startswith("podTemplate") and len(set(names)) == len(items):
        return names
    return [str(index) for index in range(len(items))]


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value and isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(f"{path}.{key}", child)
    elif value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
        for label, item in zip(_item_labels(value, path), value, strict=True):
            yield from _leaves(f"{path}[{label}]", item)
    elif not (path.startswith("podTemplate") and path.endswith(f"[{value}].name")):  # The path has the name already.
        yield path, value


def flatten_spec(raw_spec: dict[str, Any]) -> dict[str, str]:
    """The fields that make a revision, as text by path, such as {"model.maxContext": "4096"}."""
    fields = {}
    for root, section in revision_fields(raw_spec).items():
        for path, value in _leaves(root, section):
            if _is_sensitive(path):
                fields[path] = digest(value)
            else:
                fields[path] = value if isinstance(value, str) else json.dumps(value)
    return fields


def _shorten(text: str, max_length: int) -> str:
    """Cuts out the middle, because an image's tag and a path's last name are at the end."""
    if len(text) <= max_length:
        return text
    half = (max_length - len("...")) // 2
    return f"{text[:half]}...{text[-half:]}"


def _describe_change(path: str, old: str | None, new: str | None) -> str:
    name = _shorten(path, MAX_PATH_LENGTH)
    if not _is_sensitive(path):
        return f"{name}: {_shorten(old or UNSET, MAX_VALUE_LENGTH)} -> {_shorten(new or UNSET, MAX_VALUE_LENGTH)}"
    if old is None:
        return f"{name}: added"
    return f"{name}: removed" if new is None else f"{name}: changed"


def changed_fields(old: ResolvedRevision, new_fields: dict[str, str]) -> list[str]:
    """A short list of changes, such as ["model.maxContext: 4096 -> 512"]."""
    if old.spec_fields is None:
        # An earlier release made this record, and the model's name is the only field that it holds as written.
        new_model = new_fields.get("model.name")
        changes = [] if new_model == old.model else [_describe_change("model.name", old.model, new_model)]
        return [*changes, "other fields unknown (an earlier release did not record them)"]

    old_fields = old.spec_fields
    paths = [path for path in old_fields | new_fields if old_fields.get(path) != new_fields.get(path)]
    paths.sort(key=lambda path: (_is_sensitive(path), path))
    changes = [_describe_change(path, old_fields.get(path), new_fields.get(path)) for path in paths[:MAX_CHANGES]]
    if len(paths) > MAX_CHANGES:
        changes.append(f"and {len(paths) - MAX_CHANGES} more")
    return changes


def with_changes(message: str, changes: list[str] | None) -> str:
    """Adds a sentence that lists the changes. The result has no final full stop, like an event's message."""
    if not changes:
        return message
    return f"{message.rstrip('.')}. Changed fields: {'; '.join(changes)}"
