"""What a client received, and what that amounts to."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum


class Ending(StrEnum):
    ANSWERED = "answered"
    REFUSED = "refused as bad input"
    LEFT = "left by the client"
    FAILED = "ended by an error"
    WRONG = "wrong"
    CUT_SILENTLY = "cut with no error"
    HUNG = "never ended"
    MISJUDGED = "bad input with the wrong status"


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None

    def starts(self, whole: "Choice") -> bool:
        return whole.text.startswith(self.text) and whole.logprobs[: len(self.logprobs)] == self.logprobs


@dataclass
class Reply:
    """It is filled in as parts arrive, so a broken one shows what came before."""

    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    tokens: int | None = None  # from the usage
    error: str | None = None
    status: int | None = None  # of a refusal, as HTTP numbers it
    interrupted: Ending | None = None  # the client stopped waiting: LEFT or HUNG

    def add(self, index: int, text: str, logprobs: list[float], finish: str | None) -> None:
        choice = self.choices[index]
        choice.text += text
        choice.logprobs += array("f", logprobs)  # as gRPC carries them
        choice.finish = finish or choice.finish


def ending(reply: Reply, reference: Reply) -> Ending:
    """Whatever arrived must be right, however the request ended."""
    for index, choice in reply.choices.items():
        right = reference.choices.get(index)
        if right is None or not (choice == right if choice.finish else choice.starts(right)):
            return Ending.WRONG
    if reply.interrupted or reply.error is not None:
        return reply.interrupted or Ending.FAILED
    if reply.choices != reference.choices or reply.tokens is None:
        return Ending.CUT_SILENTLY
    return Ending.ANSWERED if reply.tokens == reference.tokens else Ending.WRONG


def ending_of_bad_input(reply: Reply, refusal: int) -> Ending:
    if reply.interrupted:
        return reply.interrupted
    if reply.status == refusal:
        return Ending.REFUSED
    unreached = reply.error is not None and reply.status in (None, 503)
    return Ending.FAILED if unreached else Ending.MISJUDGED
