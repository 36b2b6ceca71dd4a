"""Names the card, and measures the bandwidth that the kernels are judged against."""

from collections.abc import Iterator
from importlib import import_module

import torch

from gpu_bench.bench import Bench
from gpu_bench.figures import Figure


def bandwidth(bench: Bench) -> Iterator[Figure]:
    """The best of three ways, since a low figure would flatter our kernels. Bytes read and written both count."""
    source = bench.random(2 * bench.sizes.rotation // 4)
    target = torch.empty_like(source)
    rates = {
        "copy": 2 * source.nbytes / bench.replayed(lambda: target.copy_(source)),
        "negation": 2 * source.nbytes / bench.replayed(lambda: torch.neg(source, out=target)),
        "sum": source.nbytes / bench.replayed(source.sum),
    }
    on_gpu = bench.device.type == "cuda"
    machine = {"card": torch.cuda.get_device_name() if on_gpu else "none (toy shapes on a CPU)"}
    machine |= {package: str(import_module(package).__version__) for package in ("torch", "triton")[: 1 + on_gpu]}
    details = {"bytes_per_second": rates, "machine": machine}
    yield Figure("Memory bandwidth", max(rates.values()) / 1e9, "GB/s", details=details)
