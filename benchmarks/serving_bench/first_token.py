"""What each protocol adds to the first token. The engine answers at once, so all of the wait is added."""

import json
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any

import grpc

from serving_bench import servers
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

TARGET_MS = 2
REQUESTS, WARM_UP = 300, 20
TOKENISED = "a chat of 1,000 tokens, with its tokenising"  # which is no protocol's cost, so it has no target
PAUSE_SECONDS = 0.005  # so that each request finds the server asleep


def over_http(connection: HTTPConnection, fields: dict[str, Any]) -> float:
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    body = json.dumps(fields | {"stream": True}).encode()
    started = time.perf_counter()
    connection.request("POST", path, body)
    response = connection.getresponse()
    first = response.readline()
    seconds = time.perf_counter() - started
    if b'"choices"' not in first or not response.read().endswith(b"[DONE]\n\n"):
        raise RuntimeError(f"the server answered {first!r}")
    return seconds


def over_grpc(stub: InferenceStub, fields: dict[str, Any]) -> float:
    renamed = {"prompt_token_ids" if isinstance(v, list) and k == "prompt" else k: v for k, v in fields.items()}
    request = GenerateRequest(**renamed)
    started = time.perf_counter()
    replies = stub.Generate(request)
    next(replies)
    seconds = time.perf_counter() - started
    list(replies)
    return seconds


def _milliseconds(ask: Callable[[], float]) -> tuple[float, float]:
    samples = []
    for _ in range(WARM_UP + REQUESTS):
        time.sleep(PAUSE_SECONDS)
        samples.append(1e3 * ask())
    return statistics.median(samples[WARM_UP:]), statistics.quantiles(samples[WARM_UP:], n=100)[-1]


def measure() -> servers.Result:
    print(f"First token before a scripted engine, in ms: the median (and P99) of {REQUESTS} requests")
    worst = {"HTTP": 0.0, "gRPC": 0.0}
    with (
        servers.scripted(0) as server,
        closing(HTTPConnection(server.http)) as connection,
        grpc.insecure_channel(server.grpc, [("SingleThreadedUnaryStream", 1)]) as channel,
    ):
        ids = server.tokens(1000)
        text = server.ask("/detokenize", {"tokens": ids})["prompt"]
        prompts: dict[str, dict[str, Any]] = {
            "a chat of one sentence": {"messages": [{"role": "user", "content": servers.SENTENCE}]},
            "1,000 token ids": {"prompt": ids},
            TOKENISED: {"messages": [{"role": "user", "content": text}]},
        }
        protocols = {"HTTP": partial(over_http, connection), "gRPC": partial(over_grpc, InferenceStub(channel))}
        for label, prompt in prompts.items():
            for name, ask in protocols.items():
                median, tail = _milliseconds(partial(ask, prompt | {"max_tokens": 1, "ignore_eos": True}))
                if label != TOKENISED:
                    worst[name] = max(worst[name], median)
                print(f"  {name}, {label}: {median:.2f} ({tail:.2f})")
    figure = f"HTTP adds {worst['HTTP']:.2f} ms to the first token and gRPC {worst['gRPC']:.2f} ms"
    return max(worst.values()) < TARGET_MS, figure
