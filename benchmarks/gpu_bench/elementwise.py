"""The small kernels that only some families launch, at Gemma 4's sizes. What they cost is their latency."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from gpu_bench.bench import Bench
from gpu_bench.figures import Figure
from specfleet_kernels.interface import GELU_TANH, WIDTH_ALIGNMENT, DeferredNorm

HIDDEN_SIZE = 5376
VOCAB_SIZE = 262144
PER_LAYER_WIDTH = 256
NUM_LAUNCHES = 8  # in one graph, so that the time to start the graph is shared


def measure(bench: Bench) -> Iterator[Figure]:
    kernels = bench.kernels
    x, residual, weighted = (bench.random(1, HIDDEN_SIZE) for _ in range(3))
    weight = bench.random(HIDDEN_SIZE)
    norm = DeferredNorm(weight, 1e-6, weighted.bfloat16(), bench.random(1, HIDDEN_SIZE // WIDTH_ALIGNMENT))
    gates = bench.random(1, PER_LAYER_WIDTH)
    activated = torch.empty_like(gates, dtype=torch.bfloat16)

    launches = {
        "A norm after a block": partial(kernels.add_normalized, x, weight, 1e-6, residual, 1.0, norm),
        "The soft cap on logits": partial(kernels.soft_cap, bench.random(1, VOCAB_SIZE), 30.0),
        "The gate on a layer's own input": partial(kernels.activate, gates, residual, 0, GELU_TANH, activated),
    }
    for name, launch in launches.items():
        seconds = bench.time_graph(partial(_repeat, launch)) / NUM_LAUNCHES
        yield Figure(f"{name}, one row", 1e6 * seconds, "µs")


def _repeat(launch: Callable[[], None]) -> None:
    for _ in range(NUM_LAUNCHES):
        launch()
