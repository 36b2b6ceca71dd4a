"""`tool_choice` in chat and in Responses, which differ only in the object that names a function."""

from typing import Any

from pydantic import ValidationInfo

from specfleet_protocol.validation.body import Body


def parse_tool_choice(choice: Any, named_tool: type[Body], info: ValidationInfo) -> Any:
    if isinstance(choice, dict):
        return named_tool.model_validate(choice, context=info.context)
    if choice not in ("none", "auto", "required"):
        raise ValueError("must be 'none', 'auto', 'required', or an object that names a function")
    return choice
