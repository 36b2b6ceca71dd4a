"""What a client received, and how that compares with the reference response."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self


class RequestEnding(StrEnum):
    ANSWERED = "answered"
    REFUSED = "refused as bad input"
    ABANDONED = "left by the client"
    FAILED = "ended by an error"
    WRONG = "wrong"
    CUT_SILENTLY = "cut with no error"
    HUNG = "never ended"
    WRONG_STATUS = "bad input with the wrong status"


@dataclass
class ReceivedChoice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def agrees_with(self, reference: Self) -> bool:
        """A finished choice must equal the reference, and an unfinished one must be a prefix of it."""
        if self.finish_reason:
            return self == reference
        return reference.text.startswith(self.text) and reference.logprobs[: len(self.logprobs)] == self.logprobs


@dataclass
class ReceivedResponse:
    choices: defaultdict[int, ReceivedChoice] = field(default_factory=lambda: defaultdict(ReceivedChoice))
    token_ids: list[int] = field(default_factory=list)  # if they were asked for
    completion_tokens: int | None = None  # from the usage
    error: str | None = None
    status: int | None = None  # of a refusal, as HTTP numbers it
    interrupted: RequestEnding | None = None  # ABANDONED or HUNG, if the client stopped waiting

    def add(self, index: int, text: str, logprobs: list[float], finish_reason: str | None) -> None:
        choice = self.choices[index]
        choice.text += text
        choice.logprobs += array("f", logprobs)  # rounded to 32 bits, as gRPC carries them
        choice.finish_reason = finish_reason or choice.finish_reason


def classify(response: ReceivedResponse, reference: ReceivedResponse) -> RequestEnding:
    """Whatever arrived must be right, however the request ended."""
    for index, choice in response.choices.items():
        if index not in reference.choices or not choice.agrees_with(reference.choices[index]):
            return RequestEnding.WRONG
    if response.interrupted:
        return response.interrupted
    if response.error is not None:
        return RequestEnding.FAILED
    if response.choices != reference.choices or response.completion_tokens is None:
        return RequestEnding.CUT_SILENTLY
    if response.completion_tokens != reference.completion_tokens:
        return RequestEnding.WRONG
    return RequestEnding.ANSWERED


def classify_bad_input(response: ReceivedResponse, expected_status: int) -> RequestEnding:
    if response.interrupted:
        return response.interrupted
    if response.status == expected_status:
        return RequestEnding.REFUSED
    reached_no_server = response.error is not None and response.status in (None, 503)
    return RequestEnding.FAILED if reached_no_server else RequestEnding.WRONG_STATUS
