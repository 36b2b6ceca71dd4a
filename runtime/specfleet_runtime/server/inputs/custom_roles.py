"""Checks that a chat template shows the messages whose roles are a client's own.

Many templates skip a role that they do not know, or write it as the user's or the assistant's, and say nothing. To find
out, the conversation is rendered with a marker for each such message's text, and again with those roles renamed.
"""

import re
import uuid
from collections.abc import Callable
from dataclasses import replace

from specfleet_protocol.conversation import STANDARD_ROLES, Conversation
from specfleet_protocol.errors import RequestError, quoted


def check_custom_roles(conversation: Conversation, render: Callable[[Conversation], str], param: str) -> None:
    """`render` raises a `RequestError` if the template refuses. `param` is the field that holds the messages."""
    messages = conversation.messages
    roles = {index: message.role for index, message in enumerate(messages) if message.role not in STANDARD_ROLES}
    if not roles:
        return

    marker = uuid.uuid4().hex
    texts_before = _texts_before_messages(conversation, roles, marker, render)
    try:
        texts_if_renamed = _texts_before_messages(conversation, dict.fromkeys(roles, marker), marker, render)
    except RequestError:
        texts_if_renamed = {}  # The template takes only the roles that it knows, and it took these.

    for index, role in roles.items():
        if index not in texts_before:
            problem = "would leave this message out"
        elif texts_before[index] == texts_if_renamed.get(index):
            problem = "would show this message without its role"
        else:
            continue
        field = f"{param}[{index}].role"
        raise RequestError(
            f"{field!r} is {quoted(role)}, which the chat template does not know: it {problem}. "
            f"Use one of {', '.join(map(repr, STANDARD_ROLES))}.",
            param=field,
        )


def _texts_before_messages(
    conversation: Conversation, roles: dict[int, str], marker: str, render: Callable[[Conversation], str]
) -> dict[int, str]:
    """Gives the messages of these indices these roles. Returns what leads up to each one that is shown, by index."""
    messages = list(conversation.messages)
    for index, role in roles.items():
        messages[index] = replace(messages[index], role=role, content=f"{marker}_{index}_")
    pieces = re.split(rf"{marker}_(\d+)_", render(replace(conversation, messages=messages)))
    return {int(index): text for text, index in zip(pieces[::2], pieces[1::2], strict=False)}
