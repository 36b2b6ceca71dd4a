"""The server under test, which has one command line for all kinds of traffic. Linux only."""

import asyncio
import json
import re
import secrets
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import launcher
from specfleet_api.pod import K_ANNOTATION
from specfleet_api.stats import PodStats
from specfleet_checks.client import Client, TimedCompletion
from specfleet_checks.workload import Prompt

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTERS = ["model:HuggingFaceTB/SmolLM2-135M-Instruct", "suffix"]
CACHE_GIB = 1
FLAGS = f"--device cpu --weights fp8 --kv-cache-size {CACHE_GIB}Gi".split()
AVX2_ONLY = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma", "ATEN_CPU_CAPABILITY": "avx2"}
STATS = TypeAdapter(PodStats)


@dataclass(frozen=True)
class Burst:
    """The outcome of requests that were sent together."""

    completions: list[TimedCompletion]
    seconds: float

    @property
    def time_per_token(self) -> float:
        decode_seconds = sum(completion.decode_seconds for completion in self.completions)
        return decode_seconds / sum(completion.decoded_tokens for completion in self.completions)

    @property
    def throughput(self) -> float:
        """Output tokens a second, with the time of prefill included."""
        return sum(completion.completion_tokens for completion in self.completions) / self.seconds


def decode_rate(bursts: list[Burst]) -> float:
    """Tokens a second, over all of the bursts."""
    completions = [completion for burst in bursts for completion in burst.completions]
    return 1 / Burst(completions, sum(burst.seconds for burst in bursts)).time_per_token


async def send_burst(url: str, prompts: Sequence[Prompt], **options: Any) -> Burst:
    chats = [
        [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        for prompt in prompts
    ]
    options.setdefault("temperature", 0)
    async with Client(url) as client:
        started = time.perf_counter()
        completions = await asyncio.gather(*(client.generate(chat, **options) for chat in chats))
        return Burst(completions, time.perf_counter() - started)


@dataclass(frozen=True)
class CpuServer:
    url: str
    admin_url: str
    pid: int
    annotations_file: Path

    def stats(self) -> PodStats:
        with urllib.request.urlopen(f"{self.admin_url}/stats") as response:
            return STATS.validate_json(response.read())

    def annotate(self, key: str, value: str) -> None:
        """Sets one annotation, in the format of the downward API's file."""
        others = [line for line in self.annotations_file.read_text().splitlines() if not line.startswith(f"{key}=")]
        new_file = self.annotations_file.with_suffix(".new")
        new_file.write_text("\n".join([*others, f"{key}={json.dumps(value)}"]))
        new_file.replace(self.annotations_file)

    async def set_k(self, k: int) -> None:
        """Sets K through the annotations file, as the operator does, and waits for the engine to use it."""
        self.annotate(K_ANNOTATION, str(k))
        while self.stats().engine.k != k:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def send_uncached(self, prompts: Sequence[Prompt], **options: Any) -> Burst:
        """Sends as a new tenant, for whom there are no cached prefixes and no earlier outputs to draft from."""
        return await send_burst(self.url, prompts, cache_salt=secrets.token_hex(8), ignore_eos=True, seed=1, **options)


def peak_memory_gib(pid: int) -> float:
    """Adds up the peak resident sizes of a process and its descendants, so memory that they share counts twice."""
    process = Path(f"/proc/{pid}")
    peak_kib = int(re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())[0])
    children = [int(child) for file in process.glob("task/*/children") for child in file.read_text().split()]
    return peak_kib / 2**20 + sum(map(peak_memory_gib, children))


@contextmanager
def serving(
    model: str, drafters: Sequence[str], weights: str = "fp8", is_avx2_only: bool = False
) -> Iterator[CpuServer]:
    with tempfile.TemporaryDirectory() as folder:
        annotations_file = Path(folder, "annotations")
        annotations_file.touch()
        drafter_flags = [f"--drafter={drafter}" for drafter in drafters]
        # Of two flags of one name, the later counts.
        flags = [*FLAGS, f"--weights={weights}", f"--annotations={annotations_file}", *drafter_flags]
        with launcher.serve(model, *flags, environment=AVX2_ONLY if is_avx2_only else None) as server:
            server.ready()
            yield CpuServer(server.url, server.admin, server.process.pid, annotations_file)
