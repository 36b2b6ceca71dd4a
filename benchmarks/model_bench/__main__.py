"""One stream of each family and weight format, in turn with Llama in FP8. Families run with `weights: fp8`.

Speed is the bytes of weights that a step reads, over its time. Memory is what loading the model as it is stored adds to
this process, over the size of its files. The peak while loading also counts the pages of the files that are mapped.
"""

import argparse
import gc
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import transformers

from engine_harness import Harness
from harness import report
from harness.comparison import RatioInterval, ratio_interval, rotated
from model_bench.checkpoints import FORMAT_WRITERS, write_family, write_format
from model_bench.families import FAMILY_ROWS, LLAMA_1B
from specfleet_api.settings import Weights
from specfleet_kernels.interface import Kernels
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.models import registry
from specfleet_runtime.runner.startup.backend import choose_kernels
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_serving.resources import heap

MIN_SPEED_RATIO = 0.8
MAX_MEMORY_RATIO = 1.1

PROMPT = tuple(random.Random(0).choices(range(256), k=64))
NUM_ROUNDS = 8
STEPS_PER_ROUND = 9
NUM_WARM_UP_STEPS = 4
MAX_CONTEXT = 256
KV_CACHE_BYTES = 256 << 20
RESET_PEAK = "5"  # makes Linux count this process's peak memory afresh


class Stream:
    """An engine with no drafter, and one request at a time."""

    def __init__(self, kernels: Kernels, folder: Path, weights: Weights) -> None:
        settings = {"weights": weights, "max_context": MAX_CONTEXT, "kv_cache_size": KV_CACHE_BYTES}
        self._engine = Harness(kernels, folder, drafters=[], warm=False, **settings).engine
        self._engine.handle(RuntimeConfig(k=0, min_acceptance=0.0))
        self._num_requests = 0
        self.bytes_per_step = bytes_per_step(folder, weights)

    def start_request(self) -> None:
        while not self._engine.is_idle:
            self._engine.step()
        self._num_requests += 1
        max_tokens = NUM_WARM_UP_STEPS + NUM_ROUNDS * STEPS_PER_ROUND + 1
        self._engine.handle(AddRequest(self._num_requests, PROMPT, max_tokens, SamplingParams(temperature=0)))
        for _ in range(NUM_WARM_UP_STEPS):
            self._engine.step()

    def bytes_per_second(self) -> float:
        seconds = []
        for _ in range(STEPS_PER_ROUND):
            start = time.perf_counter()
            [output] = self._engine.step()
            seconds.append(time.perf_counter() - start)
            if len(output.tokens) != 1:
                raise RuntimeError(f"A step gave {len(output.tokens)} tokens: {output.error}")
        return self.bytes_per_step / statistics.median(seconds)


class MemoryRatios(NamedTuple):
    loaded: float
    peak: float


class RowResult(NamedTuple):
    bytes_per_step: float
    bytes_per_second: float
    speed_ratio: RatioInterval
    memory: MemoryRatios


def bytes_per_step(folder: Path, weights: Weights) -> float:
    """Padding is read too, but does not count."""
    planned = PlannedModel(str(folder), weights=weights)
    architecture = planned.architecture
    sizes = planned.partition().weight_sizes
    num_bytes = sum(count * size.top_k * size.num_bytes for size, count in sizes.items())
    num_padded = sum(count * size.top_k * size.num_elements for size, count in sizes.items())

    _, num_active = architecture.count_parameters()
    if not architecture.tie_word_embeddings:  # A step reads only one row of the table.
        num_active -= architecture.vocab_size * architecture.hidden_size
    return num_bytes * min(num_active / num_padded, 1)


def resident_bytes() -> int:
    gc.collect()
    heap.trim()
    return status_bytes("RssAnon") + status_bytes("RssShmem")


def status_bytes(field: str) -> int:
    [kib] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


def memory_ratios(kernels: Kernels, folder: Path) -> MemoryRatios:
    """The buffers for a batch are kept small. They do not grow with depth, so a few layers would exaggerate them."""
    checkpoint = Checkpoint(str(folder))
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text(RESET_PEAK)
    peak_before = status_bytes("VmHWM")

    model = registry.load(checkpoint, LoadConfig(kernels, BF16, max_num_tokens=1, max_model_len=MAX_CONTEXT))
    num_bytes = resident_bytes() - before
    peak_bytes = status_bytes("VmHWM") - peak_before
    del model

    file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return MemoryRatios(num_bytes / file_bytes, peak_bytes / file_bytes)


def measure(name: str, kernels: Kernels, llama: Stream) -> RowResult:
    with tempfile.TemporaryDirectory() as parent:
        is_family = name in FAMILY_ROWS
        folder = write_family(FAMILY_ROWS[name], Path(parent)) if is_family else write_format(name, Path(parent))
        stream = Stream(kernels, folder, "fp8" if is_family else "checkpoint")
        streams = [stream, llama]
        for each in streams:
            each.start_request()

        rates: dict[Stream, list[float]] = {each: [] for each in streams}
        for round_index in range(NUM_ROUNDS):
            for each in rotated(streams, round_index):
                rates[each].append(each.bytes_per_second())
        speed_ratio = ratio_interval(rates[stream], rates[llama])
        # Memory comes last, when the kernels have been compiled.
        memory = memory_ratios(kernels, folder)
        return RowResult(stream.bytes_per_step, statistics.median(rates[stream]), speed_ratio, memory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="model_bench", description=__doc__)
    options = report.parse_with_sections(parser, [*FAMILY_ROWS, *FORMAT_WRITERS])
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    report.print_machine()
    kernels = choose_kernels("cpu")
    with tempfile.TemporaryDirectory() as parent:
        llama = Stream(kernels, write_family(LLAMA_1B, Path(parent)), "fp8")

    print("| Model | MB a step | GB/s | Of Llama in FP8 (95% interval) | Memory over files | Peak while loading |")
    print("|---|---|---|---|---|---|")
    results = {}
    for name in options.sections:
        result = results[name] = measure(name, kernels, llama)
        low, estimate, high = result.speed_ratio
        print(
            f"| {name} | {result.bytes_per_step / 1e6:.0f} | {result.bytes_per_second / 1e9:.1f} "
            f"| {estimate:.2f} ({low:.2f} to {high:.2f}) | {result.memory.loaded:.2f} | {result.memory.peak:.2f} |"
        )

    lowest_speed, slowest = min((result.speed_ratio.estimate, name) for name, result in results.items())
    highest_memory, largest = max((result.memory.loaded, name) for name, result in results.items())
    speed = f"{slowest} reads at {lowest_speed:.2f} of Llama's rate, of {MIN_SPEED_RATIO} wanted"
    memory = f"{largest} takes {highest_memory:.2f} times its files, of {MAX_MEMORY_RATIO} allowed"
    verdicts = [
        report.BenchmarkResult(lowest_speed >= MIN_SPEED_RATIO, speed),
        report.BenchmarkResult(highest_memory <= MAX_MEMORY_RATIO, memory),
    ]
    report.conclude(*report.combine(verdicts))


if __name__ == "__main__":
    main()
