"""Checks the predictions of `specfleet plan`: against real models on this CPU, and against GPUs' published figures."""

import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpu_bench import random_model
from gpu_bench.sizes import REAL, ModelShape
from harness import report
from specfleet_kernels.interface import PAGE_SIZE, Kernels, PackedWeight
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.models import registry
from specfleet_runtime.runner.batch_limits import BATCH_LIMITS
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.runner.startup.backend import choose_kernels
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.sizing.devices import GPUS, DeviceProfile, Interconnect
from specfleet_runtime.sizing.planned_model import PlannedModel
from specfleet_runtime.sizing.roofline import DecodeWorkload, attention_seconds, step_seconds

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
WORKLOADS = [
    DecodeWorkload(num_streams=1, context_len=256),
    DecodeWorkload(num_streams=4, context_len=256),
    DecodeWorkload(num_streams=16, context_len=256),
    DecodeWorkload(num_streams=32, context_len=256),
    DecodeWorkload(num_streams=4, context_len=2048),
    DecodeWorkload(num_streams=4, context_len=256, tokens_per_stream=4),
]
NUM_REPEATS = 5
MAX_MEDIAN_ERROR = 0.2
MODEL_PACKAGES = ("specfleet_runtime.models", "specfleet_runtime.layers")


class StepTime(NamedTuple):
    predicted_seconds: float
    measured_seconds: float


class PublishedFigure(NamedTuple):
    description: str
    predicted: float
    published: float


def loaded_bytes(model: Any) -> int:
    """Of every packed weight that a loaded model refers to, with its scales, and of the embedding tables."""
    has_own_table = 0 in model.layer_indices and model.embedding.table.dim() == 2  # A tied one is in blocks.
    num_bytes = model.embedding.table.nbytes if has_own_table else 0
    if model.per_layer_embedding:
        num_bytes += model.per_layer_embedding.table.nbytes
    visited = set()
    pending = [model]
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))

        if isinstance(value, PackedWeight):
            group_tensors = () if value.groups is None else (value.groups.scales, value.groups.zero_points)
            tensors = (value.data, value.scales, value.smoothing, *group_tensors)
            num_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
        elif isinstance(value, dict):
            pending += value.values()
        elif type(value).__module__.startswith(MODEL_PACKAGES) and hasattr(value, "__dict__"):
            pending += vars(value).values()
    return num_bytes


def median_seconds(run: Callable[[], object]) -> float:
    def time_once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    run()
    return statistics.median(time_once() for _ in range(NUM_REPEATS))


def profile_this_cpu() -> DeviceProfile:
    """Takes three figures from bare BF16 products, of 1 GiB and of nearly nothing. None is fitted to a model."""
    kernels = choose_kernels("cpu")
    small = 128
    large = 2048
    weights = {}
    for size in (small, large):
        matrix = torch.ones(size, size, dtype=torch.bfloat16)
        weights[size] = [kernels.pack_weight(matrix.clone(), None, False) for _ in range(128)]

    def product_seconds(size: int, num_rows: int, num_products: int) -> float:
        x = torch.ones(num_rows, size, dtype=torch.bfloat16)
        out = torch.empty(num_rows, size)

        def launch() -> None:
            for weight in weights[size][:num_products]:
                kernels.linear(x, weight, out)

        return median_seconds(kernels.capture(launch)) / num_products

    unused_link = Interconnect(bytes_per_second=1, latency_seconds=0)
    return DeviceProfile(
        name="cpu",
        memory_bytes=resource_limits.memory_limit(),
        memory_bytes_per_second=2 * large**2 / product_seconds(large, num_rows=1, num_products=128),
        flops=2 * 64 * large**2 / product_seconds(large, num_rows=64, num_products=64),
        launch_seconds=product_seconds(small, num_rows=1, num_products=128),
        link=unused_link,
        network=unused_link,
    )


def pages_per_stream(workload: DecodeWorkload) -> int:
    return workload.context_len // PAGE_SIZE + 1


def prepare_step(graph_runner: GraphRunner, workload: DecodeWorkload) -> Callable[[], None]:
    """Each stream has pages of its own. Its tokens are random, so that they choose different experts."""
    batch = InputBatch()
    rng = random.Random(0)
    num_pages = pages_per_stream(workload)
    num_tokens = int(workload.tokens_per_stream)
    chain_masks = [(2 << depth) - 1 for depth in range(num_tokens)]
    for stream in range(workload.num_streams):
        page_table = tuple(range(stream * num_pages, (stream + 1) * num_pages))
        sequence = Sequence([], SamplingParams(), page_table=page_table)
        tokens = [rng.randrange(graph_runner.vocab_size) for _ in range(num_tokens)]
        batch.add_tree_nodes(sequence, workload.context_len, tokens, chain_masks)
    return partial(graph_runner.launch, batch)


def measure(name: str, weights: str, kernels: Kernels, cpu: DeviceProfile) -> tuple[int, list[StepTime]]:
    """The error in the predicted bytes, and the step's time for each workload."""
    planned = PlannedModel(name, weights=weights)
    partition = planned.partition()
    limits = BATCH_LIMITS["cpu"]
    config = LoadConfig(kernels, planned.requested_format, limits.max_num_tokens, max_model_len=4096)
    model = registry.load(Checkpoint(name), config)

    num_pages = max(workload.num_streams * pages_per_stream(workload) for workload in WORKLOADS)
    graph_runner = GraphRunner(model, DeviceTokenBuffer(kernels.device), limits, num_pages, "fp8", model.vocab_size)
    cache_tensors = graph_runner.cache.page_tensors
    for tensor in cache_tensors:
        tensor.zero_()  # Memory that was never written is too quick to read.

    cache_bytes = sum(tensor.nbytes for tensor in cache_tensors)
    cache_error = abs(num_pages * page_bytes(partition.kv_cache_specs("fp8")) - cache_bytes)
    weight_error = abs(partition.weight_bytes - loaded_bytes(model))
    step_times = [
        StepTime(step_seconds([[partition]], cpu, workload), median_seconds(prepare_step(graph_runner, workload)))
        for workload in WORKLOADS
    ]
    return weight_error + cache_error, step_times


def published_figures() -> Iterator[PublishedFigure]:
    """results/sizing.md names the sources."""
    h100 = GPUS["h100"].profile("h100")

    def llama(shape: ModelShape, weights: str = "checkpoint") -> PlannedModel:
        with tempfile.TemporaryDirectory() as folder:
            config = Path(random_model.write(shape, Path(folder))) / "config.json"
            config.write_text(config.read_text().replace("random-llama", "llama"))
            return PlannedModel(str(config), weights=weights)

    def token_seconds(model: PlannedModel, tp_size: int = 1) -> float:
        return step_seconds(model.partitions(tp_size), h100, DecodeWorkload(1, 512, "bf16"))

    medium = llama(REAL.medium)
    yield PublishedFigure("Llama-3.1-8B, BF16, tokens/s", 1 / token_seconds(medium), 158)
    small_ms = 1000 * token_seconds(llama(REAL.small))
    yield PublishedFigure("Llama-3.2-1B, BF16, one fused kernel, ms a token", small_ms, 1)

    partition = medium.partition()
    long_context = 32768
    for dtype, published in (("bf16", 3.0), ("fp8", 2.77)):
        num_bytes = page_bytes(partition.kv_cache_specs(dtype)) * long_context / PAGE_SIZE
        seconds = attention_seconds(partition, h100, DecodeWorkload(1, long_context, dtype))
        yield PublishedFigure(
            f"FlashAttention-3 decoding, {dtype.upper()}, TB/s", num_bytes / seconds / 1e12, published
        )

    speedup = token_seconds(llama(REAL.large), tp_size=4) / token_seconds(llama(REAL.large, "fp8"), tp_size=4)
    yield PublishedFigure("Llama-70B, FP8 weights over BF16, taken to be on 4 H100s", speedup, 26.2 / 18.5)


def main() -> None:
    for description, predicted, published in published_figures():
        print(f"{description}: predicted {predicted:.3g}, published {published:.3g} ({predicted / published - 1:+.0%})")

    report.print_machine()
    cpu = profile_this_cpu()
    print(
        f"{cpu.memory_bytes_per_second / 1e9:.1f} GB/s, {cpu.flops / 1e9:.0f} GFLOP/s, "
        f"{cpu.launch_seconds * 1e6:.1f} µs a launch"
    )
    labels = (f"{each.num_streams}x{each.context_len}x{each.tokens_per_stream}" for each in WORKLOADS)
    print("Predicted / measured ms; streams x context x nodes:", *labels)

    time_errors = []
    total_byte_error = 0
    for name in sys.argv[1:] or MODELS:
        for weights, label in (("checkpoint", "BF16"), ("fp8", "FP8")):
            gc.collect()
            byte_error, step_times = measure(name, weights, choose_kernels("cpu"), cpu)
            total_byte_error += byte_error
            time_errors += [predicted / measured - 1 for predicted, measured in step_times]
            cells = (f"{1000 * predicted:.1f} / {1000 * measured:.1f}" for predicted, measured in step_times)
            print(f"| {Path(name).name}, {label} | {' | '.join(cells)} |", flush=True)

    median_error = statistics.median(map(abs, time_errors))
    report.conclude(
        not total_byte_error and median_error <= MAX_MEDIAN_ERROR,
        f"bytes off by {total_byte_error}; times off by {min(time_errors):+.0%} to {max(time_errors):+.0%}; "
        f"median error, of {MAX_MEDIAN_ERROR:.0%} allowed, {median_error:.0%}",
    )


if __name__ == "__main__":
    main()
