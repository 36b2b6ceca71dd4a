"""The products of a model's layers, beside cuBLAS in BF16."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpu_bench.bench import Bench, check_agreement
from gpu_bench.figures import Figure, FigureTarget
from gpu_bench.sizes import ModelShape
from specfleet_kernels import four_bit, fp8
from specfleet_kernels.interface import GroupScales, PackedWeight
from specfleet_kernels.math_utils import cdiv

BANDWIDTH_TARGET = FigureTarget("at least", 85)
SPEEDUP_TARGET = FigureTarget("at least", 1.8)
ADDED_TO_RESIDUAL = ("output", "down")
# The type of each format's scales, and the size of its groups.
FOUR_BIT_FORMATS = {
    "MXFP4": (torch.float8_e8m0fnu, 32),
    "NVFP4": (torch.float8_e4m3fn, 16),
    "INT4": (torch.float16, 128),
}


class ComparedWeight(NamedTuple):
    name: str
    packed: PackedWeight
    bfloat16: Tensor  # the same values, for cuBLAS


def measure_fp8(bench: Bench) -> Iterator[Figure]:
    for shape in (bench.sizes.small, bench.sizes.medium, bench.sizes.large):
        layers = _random_layers(bench, shape, is_quantized=True)
        num_bytes = layer_bytes(shape, is_quantized=True)
        for num_rows in bench.sizes.decode_row_counts:
            seconds, cublas_seconds = _time_both(bench, layers, num_rows)
            name = f"FP8 linear, {shape.name}, rows: {num_rows}"
            details = {"bytes": num_bytes, "seconds": seconds, "cublas_seconds": cublas_seconds, "layers": len(layers)}
            percent = bench.percent_of_bandwidth(num_bytes, seconds)
            yield Figure(name, percent, "% of bandwidth", BANDWIDTH_TARGET, details=details)
            yield Figure(name, cublas_seconds / seconds, "times cuBLAS BF16", SPEEDUP_TARGET, details=details)


def measure_invariance_cost(bench: Bench) -> Iterator[Figure]:
    """Both sides are in BF16, so that the difference is not FP8's. cuBLAS may sum in another order for each size."""
    shape = bench.sizes.medium
    layers = _random_layers(bench, shape, is_quantized=False)
    for num_rows in bench.sizes.all_row_counts:
        seconds, cublas_seconds = _time_both(bench, layers, num_rows)
        name = f"Cost of invariance: BF16 linear, {shape.name}, rows: {num_rows}"
        details = {"seconds": seconds, "cublas_seconds": cublas_seconds}
        yield Figure(name, seconds / cublas_seconds, "times cuBLAS's time", details=details)


def measure_four_bit(bench: Bench) -> Iterator[Figure]:
    """One row through a layer's widest weight, in each format."""
    shape = bench.sizes.medium
    num_outputs, num_inputs = shape.matrices["gate_up"]
    data = bench.random(num_outputs, num_inputs // 2).mul(1000).int().to(torch.uint8)
    for format_name, (dtype, group_size) in FOUR_BIT_FORMATS.items():
        scales = (1 + bench.random(num_outputs, cdiv(num_inputs, group_size)).abs()) * num_inputs**-0.5
        groups = GroupScales(scales.to(dtype), group_size)
        num_bytes = data.nbytes + groups.scales.nbytes
        seconds = _time_four_bit(bench, data, groups, bench.num_copies(num_bytes))
        name = f"{format_name} linear, {shape.name}, gate and up, rows: 1"
        details = {"bytes": num_bytes, "seconds": seconds}
        yield Figure(name, bench.percent_of_bandwidth(num_bytes, seconds), "% of bandwidth", details=details)


def layer_bytes(shape: ModelShape, is_quantized: bool) -> int:
    """Weights and their scales. Activations are left out, since they stay in the L2 cache."""
    total = 0
    for num_outputs, num_inputs in shape.matrices.values():
        row_bytes = num_inputs + torch.float32.itemsize if is_quantized else num_inputs * torch.bfloat16.itemsize
        total += num_outputs * row_bytes
    return total


def _random_layers(bench: Bench, shape: ModelShape, is_quantized: bool) -> list[list[ComparedWeight]]:
    def random_weight(name: str) -> ComparedWeight:
        num_outputs, num_inputs = shape.matrices[name]
        matrix = bench.random(num_outputs, num_inputs, dtype=torch.bfloat16) * num_inputs**-0.5
        is_gated = name == "gate_up"
        if not is_quantized:
            return ComparedWeight(name, bench.kernels.pack_weight(matrix, None, is_gated), matrix)

        data, scales = fp8.quantize(matrix)
        packed = bench.kernels.pack_weight(data, scales, is_gated)
        return ComparedWeight(name, packed, fp8.dequantize(data, scales).bfloat16())

    num_layers = bench.num_copies(layer_bytes(shape, is_quantized))
    return [[random_weight(name) for name in shape.matrices] for _ in range(num_layers)]


def _time_four_bit(bench: Bench, data: Tensor, groups: GroupScales, num_copies: int) -> float:
    weights = [bench.kernels.pack_weight(data, groups, gated=False) for _ in range(num_copies)]
    x = bench.random(1, 2 * data.shape[1], dtype=torch.bfloat16)
    out = bench.random(1, len(data))

    def run() -> None:
        for weight in weights:
            bench.kernels.linear(x, weight, out)

    run()
    check_agreement(out, functional.linear(x.float(), four_bit.dequantize(data, groups)))
    return bench.time_graph(run) / num_copies


def _time_both(bench: Bench, layers: list[list[ComparedWeight]], num_rows: int) -> tuple[float, float]:
    """Our seconds for a layer, and cuBLAS's. We also apply the gate and add the residual, which cuBLAS is spared."""
    inputs = {}
    outputs = {}
    for name, packed, matrix in layers[0]:
        inputs[name] = bench.random(num_rows, matrix.shape[1], dtype=torch.bfloat16)
        expected = functional.linear(inputs[name], matrix).float()
        if packed.gated:
            gate, up = expected.chunk(2, -1)
            expected = (functional.silu(gate) * up).bfloat16()

        outputs[name] = torch.full_like(expected, 0 if name in ADDED_TO_RESIDUAL else torch.nan)
        bench.kernels.linear(inputs[name], packed, outputs[name], add=name in ADDED_TO_RESIDUAL)
        check_agreement(outputs[name], expected)

    weights = [weight for layer in layers for weight in layer]

    def run_ours() -> None:
        for name, packed, _ in weights:
            bench.kernels.linear(inputs[name], packed, outputs[name], add=name in ADDED_TO_RESIDUAL)

    def run_cublas() -> None:
        for name, _, matrix in weights:
            functional.linear(inputs[name], matrix)

    return bench.time_graph(run_ours) / len(layers), bench.time_graph(run_cublas) / len(layers)
