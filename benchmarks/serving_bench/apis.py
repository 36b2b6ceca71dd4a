"""What Responses and Messages add to the time to first token, beside chat. The engine responds at once."""

import json
import statistics
import time
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from harness.report import BenchmarkResult
from serving_bench import servers
from serving_bench.first_token import NUM_REQUESTS, NUM_WARM_UP_REQUESTS, PAUSE_SECONDS

TARGET_MS = 0.5

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
# The first event that holds a token has this.
TOKEN_MARKS = {CHAT: b'"choices"', RESPONSES: b"response.output_text.delta", MESSAGES: b"content_block_delta"}
# The numbers of earlier tool calls and of tools.
SIZES = {"one sentence": (0, 0), "an agent's 20 calls and 10 tools": (20, 10)}

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
ARGUMENTS = {"path": "notes.txt"}
QUESTION = {"role": "user", "content": servers.SENTENCE}


def chat_fields(call_ids: list[str], names: list[str]) -> dict[str, Any]:
    messages: list[Any] = [QUESTION]
    for call_id in call_ids:
        call = {"id": call_id, "function": {"name": names[0], "arguments": json.dumps(ARGUMENTS)}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": servers.SENTENCE})
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in names]
    return {"messages": messages, "tools": tools, "tool_choice": "none"}


def responses_fields(call_ids: list[str], names: list[str]) -> dict[str, Any]:
    items: list[Any] = [QUESTION]
    for call_id in call_ids:
        items.append(
            {"type": "function_call", "call_id": call_id, "name": names[0], "arguments": json.dumps(ARGUMENTS)}
        )
        items.append({"type": "function_call_output", "call_id": call_id, "output": servers.SENTENCE})
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in names]
    return {"input": items, "tools": tools, "tool_choice": "none"}


def messages_fields(call_ids: list[str], names: list[str]) -> dict[str, Any]:
    messages: list[Any] = [QUESTION]
    for call_id in call_ids:
        call = {"type": "tool_use", "id": call_id, "name": names[0], "input": ARGUMENTS}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": servers.SENTENCE}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
    tools = [{"name": name, "input_schema": SCHEMA} for name in names]
    return {"messages": messages, "tools": tools, "tool_choice": {"type": "none"}}


FIELDS = {CHAT: chat_fields, RESPONSES: responses_fields, MESSAGES: messages_fields}


def time_first_token(connection: HTTPConnection, path: str, body: bytes) -> float:
    started = time.perf_counter()
    connection.request("POST", path, body)
    response = connection.getresponse()
    has_token = any(TOKEN_MARKS[path] in line for line in response)
    seconds = time.perf_counter() - started

    response.read()
    if not has_token:
        raise RuntimeError(f"{path} answered {response.status} with no token")
    return seconds


def median_ms_by_path(connection: HTTPConnection, num_calls: int, num_tools: int) -> dict[str, float]:
    """The APIs take turns, so that noise falls on all alike."""
    call_ids = [f"call_{index}" for index in range(num_calls)]
    names = [f"read_{index}" for index in range(num_tools)]
    options = {"max_tokens": 1, "stream": True}
    bodies = {path: json.dumps(fields(call_ids, names) | options).encode() for path, fields in FIELDS.items()}

    samples: dict[str, list[float]] = {path: [] for path in bodies}
    for _ in range(NUM_WARM_UP_REQUESTS + NUM_REQUESTS):
        for path, body in bodies.items():
            time.sleep(PAUSE_SECONDS)
            samples[path].append(1e3 * time_first_token(connection, path, body))
    return {path: statistics.median(times[NUM_WARM_UP_REQUESTS:]) for path, times in samples.items()}


def measure() -> BenchmarkResult:
    print(f"First token of the same conversation in each API, in ms: the median of {NUM_REQUESTS} requests")
    extra_ms = []
    with servers.scripted(step_seconds=0) as server, closing(HTTPConnection(server.http)) as connection:
        for label, size in SIZES.items():
            medians = median_ms_by_path(connection, *size)
            print(f"  {label}: " + ", ".join(f"{path} {median:.2f}" for path, median in medians.items()))
            extra_ms += [medians[path] - medians[CHAT] for path in (RESPONSES, MESSAGES)]

    worst_ms = max(extra_ms)
    return BenchmarkResult(worst_ms < TARGET_MS, f"Responses and Messages add at most {worst_ms:.2f} ms more than chat")
