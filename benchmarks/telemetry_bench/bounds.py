"""What a broken collector does to the server's memory, log and exit, under as many requests as it can take."""

import asyncio
import signal
import time
from contextlib import nullcontext

import aiohttp
import psutil

import launcher
from collector import broken
from serving_bench import servers

FILLING, REQUESTS, CONCURRENCY = 5000, 30_000, 8  # the first fill the queue several times over
TARGET_MIB, TARGET_LINES, TARGET_EXIT_SECONDS = 2, 1, 1.5  # the last is beyond the exit with no collector
BODY = {"prompt": servers.SENTENCE, "max_tokens": 4}


async def flood(url: str, count: int, body: dict[str, object]) -> None:
    async def send() -> None:
        for _ in range(count // CONCURRENCY):
            async with session.post("/v1/completions", json=body) as response:
                await response.read()

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(send() for _ in range(CONCURRENCY)))


def _resident_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def _suffer(collector: str) -> tuple[float, int, float]:
    """The growth in memory, the lines logged and the time to exit."""
    with nullcontext("") if collector == "no" else broken(collector) as url:
        environment = launcher.keyless() | {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        with launcher.Launched(servers.scripted_command(0), environment) as server:
            pid, said = server.ready().process.pid, server.log
            asyncio.run(flood(server.url, FILLING, BODY))
            memory, cpu = _resident_mib(pid), servers.cpu_seconds(pid)
            asyncio.run(flood(server.url, REQUESTS, BODY))
            growth, cpu = _resident_mib(pid) - memory, servers.cpu_seconds(pid) - cpu
            lines, stopping = server.log.removeprefix(said).count("\n"), time.monotonic()
            server.process.send_signal(signal.SIGINT)
            server.process.wait()
            seconds = time.monotonic() - stopping
    print(
        f"  {collector} collector: {memory:.0f} MiB, then {growth:+.1f}; "
        f"{1e3 * cpu / REQUESTS:.2f} ms of CPU a request; "
        f"{lines} lines logged; exit in {seconds:.1f} s"
    )
    return growth, lines, seconds


def measure() -> servers.Result:
    print(f"The server's process over {REQUESTS:,} requests to a scripted engine, after {FILLING:,} to fill its queue")
    *_, usual = _suffer("no")
    growth, lines, seconds = map(max, _suffer("dead"), _suffer("hung"))
    met = growth <= TARGET_MIB and lines <= TARGET_LINES and seconds - usual <= TARGET_EXIT_SECONDS
    return met, f"with a broken collector memory grows {growth:.1f} MiB and an exit takes {seconds - usual:.1f} s more"
