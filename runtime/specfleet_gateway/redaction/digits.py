"""What the checks of numbers have in common."""

import re
from collections.abc import Iterator

from specfleet_gateway.redaction.rules import Candidate

DATE = re.compile(r"\d\d?([./-])\d\d?\1(?:19|20)\d\d\b|(?:19|20)\d\d([./-])\d\d?\2\d\d?\b|\d{4} ?- ?(?:19|20)\d\d$")


def digits_of(value: str) -> str:
    return re.sub(r"\D", "", value)


def compact(value: str) -> str:
    return re.sub(r"[\W_]", "", value).upper()


def alone(candidate: Candidate) -> bool:
    """Not the fraction of a decimal, nor a piece of a version or an identifier."""
    return not re.search(r"\d[.-]$|[0-9a-f]{4}-$", candidate.before[-5:]) and not re.match(r"[.-]\d", candidate.after)


def starts(value: str) -> Iterator[str]:
    """Longest first, since a match may have run on into the next number or word."""
    return (value[: group.end()] for group in reversed(list(re.finditer(r"[^\W_]+", value))))
