"""Starts the servers that the sections measure, on free loopback ports."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

import psutil

import launcher

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SENTENCE = " The river left the hills, crossed a wide plain and reached the sea near a town of 4,000 people."


@dataclass(frozen=True)
class ReadyServer:
    """Its three addresses are each `host:port`."""

    pid: int
    http: str
    grpc: str
    admin: str
    start_seconds: float

    def engine_stats(self) -> dict[str, Any]:
        return _request_json(self.admin, "GET", "/stats")["engine"]

    def prompt_token_ids(self, num_tokens: int) -> list[int]:
        body = json.dumps({"prompt": SENTENCE * num_tokens})
        return _request_json(self.http, "POST", "/tokenize", body)["tokens"][:num_tokens]

    def detokenize(self, token_ids: list[int]) -> str:
        return _request_json(self.http, "POST", "/detokenize", json.dumps({"tokens": token_ids}))["prompt"]


def _request_json(address: str, method: str, path: str, body: str | None = None) -> Any:
    with closing(HTTPConnection(address)) as connection:
        connection.request(method, path, body)
        return json.load(connection.getresponse())


def cpu_seconds(pid: int) -> float:
    """Counts that process alone, so a server's time leaves out its engine's."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def scripted_command(step_seconds: float) -> list[object]:
    return [sys.executable, "-P", "-m", "serving_bench.scripted", SMALL_MODEL, step_seconds]


def scripted(step_seconds: float) -> AbstractContextManager[ReadyServer]:
    return _when_ready(launcher.LaunchedProcess(scripted_command(step_seconds), launcher.environment_without_keys()))


def large() -> AbstractContextManager[ReadyServer]:
    return _when_ready(launcher.serve(LARGE_MODEL, "--device=cpu", "--weights=fp8", "--drain-timeout=0"))


def small(api_keys: list[str], *flags: str) -> AbstractContextManager[ReadyServer]:
    environment = {"SPECFLEET_API_KEY": ",".join(api_keys)} if api_keys else {}
    server = launcher.serve(SMALL_MODEL, "--device=cpu", "--drain-timeout=0", *flags, environment=environment)
    return _when_ready(server)


@contextmanager
def _when_ready(server: launcher.LaunchedProcess) -> Iterator[ReadyServer]:
    started = time.monotonic()
    with server:
        server.ready()
        yield ReadyServer(
            pid=server.process.pid,
            http=server.address("HTTP"),
            grpc=server.grpc,
            admin=server.address("admin"),
            start_seconds=time.monotonic() - started,
        )
