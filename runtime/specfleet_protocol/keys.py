"""How API keys are written in the environment, which a server and its clients may share."""

import re

VARIABLE = "SPECFLEET_API_KEY"


def split_keys(text: str) -> list[str]:
    """Keys are separated by commas or lines. A Secret made from a file often ends in a newline."""
    return [key for part in re.split(r"[,\n]", text) if (key := part.strip())]
