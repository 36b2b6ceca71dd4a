"""How long a stream pauses when its pod is killed, frozen or told to stop, beyond the prefill on the next pod."""

import asyncio
import signal
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from gateway_bench.gateway import backend_flag, running_gateway
from harness.report import BenchmarkResult
from serving_bench import servers
from specfleet_checks.client import Client

TARGET_SECONDS = 1
NUM_RUNS = 3  # of each fault
PROMPT = servers.SENTENCE * 8
OPTIONS: dict[str, Any] = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 1}
CHUNKS_BEFORE_FAULT = 40
CHUNKS_BETWEEN_RUNS = 5  # Each run strikes later, and so at another point between two health checks.


@dataclass(frozen=True)
class Fault:
    signal_number: signal.Signals
    hits_server: bool = True
    hits_engine: bool = True

    def strike(self, victim: servers.ReadyServer) -> None:
        server = psutil.Process(victim.pid)
        children = server.children(recursive=True) if self.hits_engine else []
        for process in [server, *children] if self.hits_server else children:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(self.signal_number)


KILL = Fault(signal.SIGKILL)
FAULTS = {
    "killed": KILL,
    "frozen": Fault(signal.SIGSTOP),
    "its engine frozen": Fault(signal.SIGSTOP, hits_server=False),
    "told to stop": Fault(signal.SIGTERM, hits_engine=False),
}


@dataclass(frozen=True)
class Run:
    pause_seconds: float  # the longest gap between two chunks
    prefill_seconds: float
    is_identical: bool

    def __str__(self) -> str:
        answer = "the same answer" if self.is_identical else "ANOTHER ANSWER"
        return f"a pause of {self.pause_seconds:.2f} s, with a prefill of {self.prefill_seconds:.2f} s; {answer}"


async def _num_resumed(gateway_url: str) -> float:
    async with aiohttp.ClientSession() as session, session.get(f"{gateway_url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    [resumed] = [family for family in families if family.name == "specfleet_gateway_streams_resumed"]
    return sum(sample.value for sample in resumed.samples)


async def _run(url: str, victim: servers.ReadyServer, survivor_url: str, fault: Fault, num_chunks: int) -> Run:
    """Each request has a salt of its own, so that no prefill finds anything in the cache."""
    chunks: list[str] = []
    arrivals: list[float] = []

    def on_text(text: str) -> None:
        chunks.append(text)
        arrivals.append(time.monotonic())
        if len(chunks) == num_chunks:
            fault.strike(victim)

    async with Client(url) as gateway, Client(survivor_url) as survivor:
        resumed = await gateway.generate(PROMPT, on_text=on_text, cache_salt=uuid.uuid4().hex, **OPTIONS)
        undisturbed = await survivor.generate(PROMPT, cache_salt=uuid.uuid4().hex, **OPTIONS)
        started_at = time.monotonic()
        await survivor.generate(PROMPT + "".join(chunks[:num_chunks]), cache_salt=uuid.uuid4().hex, max_tokens=1)
        prefill_seconds = time.monotonic() - started_at
    if await _num_resumed(url) != 1:
        raise RuntimeError("The stream did not move exactly once. A busy machine can make a healthy pod seem frozen.")
    pause_seconds = max(later - earlier for earlier, later in pairwise(arrivals))
    return Run(pause_seconds, prefill_seconds, resumed.text == undisturbed.text)


def _run_with_new_victim(survivor: servers.ReadyServer, fault: Fault, num_chunks: int) -> Run:
    with servers.small([], "--drain-timeout=60") as victim:
        # Of two idle pods, a new gateway picks the first.
        backends = [backend_flag(f"http://{server.http}", server.admin) for server in (victim, survivor)]
        try:
            with running_gateway(*backends, "--redact=secrets") as gateway:
                return asyncio.run(_run(gateway.url, victim, f"http://{survivor.http}", fault, num_chunks))
        finally:
            with suppress(psutil.NoSuchProcess):
                KILL.strike(victim)


def measure() -> BenchmarkResult:
    print(f"A sampled stream of {servers.SMALL_MODEL} loses its pod, and goes on from another")
    runs = []
    with servers.small([]) as survivor:
        for name, fault in FAULTS.items():
            for number in range(NUM_RUNS):
                runs.append(_run_with_new_victim(survivor, fault, CHUNKS_BEFORE_FAULT + number * CHUNKS_BETWEEN_RUNS))
                print(f"  {name.capitalize()}: {runs[-1]}")

    worst_seconds = max(run.pause_seconds - run.prefill_seconds for run in runs)
    num_identical = sum(run.is_identical for run in runs)
    figure = f"the pause is at most {worst_seconds:.2f} s beyond the prefill, and {num_identical} answers were the same"
    return BenchmarkResult(worst_seconds <= TARGET_SECONDS and num_identical == len(runs), figure)
