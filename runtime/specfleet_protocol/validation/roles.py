"""The roles that a chat's message may have: OpenAI's, or one of the client's own."""

import re

from specfleet_protocol.conversation import STANDARD_ROLES
from specfleet_protocol.validation.body import intended_name

MAX_ROLE_LENGTH = 64
MIN_ROLE_SIMILARITY = 0.75  # Roles are short, so one wrong letter in four is a misspelling.
OPENAI_ROLES = (*STANDARD_ROLES, "developer")

# Other APIs and data sets have these names for the standard roles. A model would not know them for what they are.
_SYNONYMS = {
    "human": "user",
    **dict.fromkeys(["ai", "bot", "chatbot", "gpt", "model"], "assistant"),
    "function": "tool",
}
# A template writes the role in a header, which it must not break. A gateway may have put a placeholder in it.
_CUSTOM_ROLE = re.compile(r"(?:[\w .-]|<[A-Z_]+_\d+>)+")


def check_role(role: str) -> str:
    if role in OPENAI_ROLES:
        return role
    if len(role) > MAX_ROLE_LENGTH or not role.strip() or not _CUSTOM_ROLE.fullmatch(role):
        raise ValueError(
            f"must be one of {', '.join(map(repr, OPENAI_ROLES))}, or a name of up to {MAX_ROLE_LENGTH} letters, "
            "digits, spaces, dots, hyphens and underscores"
        )

    name = role.strip().lower()
    intended = _SYNONYMS.get(name) or intended_name(name, OPENAI_ROLES, MIN_ROLE_SIMILARITY)
    if intended:
        raise ValueError(f"is not a known role; did you mean {intended!r}?")
    return role
