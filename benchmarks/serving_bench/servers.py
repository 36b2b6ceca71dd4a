"""Starts the servers that the sections measure, on free loopback ports."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SENTENCE = " The river left the hills, crossed a wide plain and reached the sea near a town of 4,000 people."

Result = tuple[bool, str]  # whether the target was met, and the figure


@dataclass(frozen=True)
class Server:
    pid: int
    http: str
    grpc: str
    admin: str
    start_seconds: float

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection(self.http if body else self.admin)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    def tokens(self, count: int) -> list[int]:
        return self.ask("/tokenize", {"prompt": SENTENCE * count})["tokens"][:count]

    def cpu_seconds(self) -> float:
        """Of the server's process alone, without the engine's."""
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def scripted(step_seconds: float) -> AbstractContextManager[Server]:
    return _running([sys.executable, "-P", "-m", "serving_bench.scripted", SMALL, str(step_seconds)])


def real() -> AbstractContextManager[Server]:
    flags = "--device cpu --weights fp8 --port 0 --grpc-port 0 --admin-port 0 --drain-timeout 0"
    return _running([str(Path(sys.executable).with_name("specfleet")), "serve", LARGE, *flags.split()])


@contextmanager
def _running(command: list[str]) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "SPECFLEET_API_KEY"}
    started, log = time.monotonic(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr or ():
                log += line
                if "Ready in" in line:
                    break
            else:
                sys.exit(f"{log}The server did not start.")
            ports = dict(re.findall(r"Listening for (\w+) on (\S+)", log))
            yield Server(process.pid, ports["HTTP"], ports["gRPC"], ports["admin"], time.monotonic() - started)
        finally:
            process.terminate()
            process.communicate()
