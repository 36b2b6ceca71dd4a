"""What a broken collector does to the server's memory, log and exit, under as many requests as it can take."""

import asyncio
import signal
import time
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import aiohttp
import psutil

import launcher
from collector import broken
from harness.report import BenchmarkResult
from serving_bench import servers

NUM_WARM_UP_REQUESTS = 5000  # enough to fill the exporter's queue several times over
NUM_REQUESTS = 30_000
CONCURRENCY = 8
MAX_GROWTH_MIB = 2
MAX_LOG_LINES = 1
MAX_EXTRA_EXIT_SECONDS = 1.5  # beyond the exit with no collector
BROKEN_COLLECTORS = ("dead", "hung")
BODY = {"prompt": servers.SENTENCE, "max_tokens": 4}


class CollectorImpact(NamedTuple):
    growth_mib: float
    num_log_lines: int
    exit_seconds: float


def collector_url(kind: str) -> AbstractContextManager[str]:
    """`kind` is "no", which gives an empty URL, or one of `BROKEN_COLLECTORS`."""
    return nullcontext("") if kind == "no" else broken(kind)


async def send_many(url: str, num_requests: int, body: dict[str, object]) -> None:
    async def send_share() -> None:
        for _ in range(num_requests // CONCURRENCY):
            async with session.post("/v1/completions", json=body) as response:
                await response.read()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(send_share() for _ in range(CONCURRENCY)))


def _resident_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def _measure_with(collector_kind: str) -> CollectorImpact:
    with collector_url(collector_kind) as url:
        exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        environment = launcher.environment_without_keys() | exporting
        with launcher.LaunchedProcess(servers.scripted_command(step_seconds=0), environment) as server:
            pid = server.ready().process.pid
            startup_log = server.log
            asyncio.run(send_many(server.url, NUM_WARM_UP_REQUESTS, BODY))

            mib_before = _resident_mib(pid)
            cpu_before = servers.cpu_seconds(pid)
            asyncio.run(send_many(server.url, NUM_REQUESTS, BODY))
            growth_mib = _resident_mib(pid) - mib_before
            cpu_seconds = servers.cpu_seconds(pid) - cpu_before
            new_lines = server.log.removeprefix(startup_log).splitlines()
            num_log_lines = sum(not line.startswith("{") for line in new_lines)  # The access log does not count.

            signalled_at = time.monotonic()
            server.process.send_signal(signal.SIGINT)
            server.process.wait()
            exit_seconds = time.monotonic() - signalled_at

    print(
        f"  {collector_kind} collector: {mib_before:.0f} MiB, then {growth_mib:+.1f}; "
        f"{1e3 * cpu_seconds / NUM_REQUESTS:.2f} ms of CPU a request; "
        f"{num_log_lines} lines logged; exit in {exit_seconds:.1f} s"
    )
    return CollectorImpact(growth_mib, num_log_lines, exit_seconds)


def measure() -> BenchmarkResult:
    print(
        f"The server's process over {NUM_REQUESTS:,} requests to a scripted engine, "
        f"after {NUM_WARM_UP_REQUESTS:,} to fill its queue"
    )
    baseline = _measure_with("no")
    impacts = [_measure_with(kind) for kind in BROKEN_COLLECTORS]

    growth_mib = max(impact.growth_mib for impact in impacts)
    num_log_lines = max(impact.num_log_lines for impact in impacts)
    extra_seconds = max(impact.exit_seconds for impact in impacts) - baseline.exit_seconds
    met = growth_mib <= MAX_GROWTH_MIB and num_log_lines <= MAX_LOG_LINES and extra_seconds <= MAX_EXTRA_EXIT_SECONDS
    figure = f"with a broken collector memory grows {growth_mib:.1f} MiB and an exit takes {extra_seconds:.1f} s more"
    return BenchmarkResult(met, figure)
