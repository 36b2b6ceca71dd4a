"""The requests that the clients send. All but `UNSEEDED` have one right output."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_sandbox.demo import workload

# A client of the gateway puts an address in its place, which the gateway redacts. The model sees it on both routes.
PLACEHOLDER = "<EMAIL_1>"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}, "days": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["city", "days"],
    "additionalProperties": False,
}

PROMPTS: tuple[dict[str, Any], ...] = (
    *({"prompt": passage} for passage in workload.PASSAGES),  # three pages each, which the cache can share
    {"prompt": f"Write to {PLACEHOLDER} about the night train."},
    {"prompt": "Grüße, 世界 🌍 " * 3},
    *({"messages": [{"role": "user", "content": question}]} for question in workload.QUESTIONS),
)
SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.2},
)
OUTPUT_OPTIONS: tuple[dict[str, Any], ...] = (
    {"max_tokens": 1},
    {"max_tokens": 70, "logprobs": 0},
    {"max_tokens": 40, "stop": ["e", "~"]},
    {"max_tokens": 24, "n": 3, "logprobs": 2},
    {"max_tokens": 60, "structured_outputs": {"json": json.dumps(SCHEMA)}},
)


@dataclass(frozen=True, eq=False)
class SoakCase:
    """`fields` are named as in gRPC."""

    fields: dict[str, Any]
    expected_status: HTTPStatus | None = None  # for bad input
    raw_body: bytes | None = None  # is sent over HTTP in place of the fields


def _good_cases() -> Iterator[SoakCase]:
    for seed, (prompt, sampling, options) in enumerate(itertools.product(PROMPTS, SAMPLINGS, OUTPUT_OPTIONS)):
        yield SoakCase(prompt | sampling | options | {"seed": seed})


GOOD = tuple(_good_cases())
# Each grows to a third of a pod's cache, so a few at once are preempted.
LONG = tuple(
    SoakCase({"prompt": subject, "max_tokens": 600, "ignore_eos": True, "temperature": seed % 2, "seed": seed})
    for seed, subject in enumerate(workload.SUBJECTS)
)
# Only the gateway knows their seed, so each is checked afterwards, by scoring its tokens.
UNSEEDED = tuple(
    SoakCase(
        {
            "prompt": subject,
            "max_tokens": 600,
            "ignore_eos": True,
            "temperature": 1,
            "logprobs": 0,
            "return_token_ids": True,
            "skip_special_tokens": False,
        }
    )
    for subject in workload.SUBJECTS[:2]
)
BAD = (
    SoakCase({"prompt": "Too hot", "temperature": 9}, HTTPStatus.BAD_REQUEST),
    SoakCase({"prompt": "Too long. " * 200}, HTTPStatus.BAD_REQUEST),
    SoakCase({"max_tokens": 4}, HTTPStatus.BAD_REQUEST),
    SoakCase(
        {"prompt": "No such schema", "structured_outputs": {"json": '{"type": "nonsense"}'}}, HTTPStatus.BAD_REQUEST
    ),
    SoakCase({"prompt": "No such model", "model": "another"}, HTTPStatus.NOT_FOUND),
    *(
        SoakCase({}, HTTPStatus.BAD_REQUEST, body)
        for body in (b"", b'{"prompt": "cut sh', b'{"prompt": "\xff\xfe"}', b'{"promt": "typo"}', b"[" * 5000)
    ),
    SoakCase({}, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, b" " * (MAX_BODY_BYTES + 1)),
)
