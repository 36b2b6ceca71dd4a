"""What the dense and the expert kernel share before their sums are finished: their arguments, and a step along K."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.matmul import four_bit
from specfleet_kernels.gpu.matmul.activations import (
    MAX_ROWS_ROUNDED_IN_LOOP,
    RoundedRows,
    dot_fp8,
    plan_rounded_output,
    quantize_activations,
    quantize_block,
)
from specfleet_kernels.gpu.matmul.epilogue import load_scales
from specfleet_kernels.gpu.matmul.packing import is_block_scaled, load_weights, step_inputs
from specfleet_kernels.gpu.numerics import decode_fp8, dot
from specfleet_kernels.interface import SILU, DeferredNorm, ExpertRouting, PackedWeight

GATHER_BLOCK_SIZE = tl.constexpr(512)


def prepare_operands(
    launcher: TritonLauncher,
    x: Tensor | DeferredNorm,
    weight: PackedWeight,
    out: Tensor,
    block_m: int,
    num_m_blocks: int,
    num_reserved_floats: int = 0,
    norm: DeferredNorm | None = None,
    routing: ExpertRouting | None = None,
) -> tuple[dict[str, Any], RoundedRows | None]:
    """Rounds or reorders `x` if that takes a launch. Returns the shared arguments, and the rows to be rounded.

    The epilogue is chosen at run time, to keep the compiled kernels few. So a tensor that is not used is replaced by a
    placeholder of the same type. Only a bias and an activation other than SiLU make kernels of their own.
    """
    activations = x.weighted if isinstance(x, DeferredNorm) else x
    if weight.groups is not None and weight.groups.input_order is not None:
        activations = _gather_columns(launcher, activations, weight.groups.input_order, routing, num_reserved_floats)

    rounded = rounded_output = rounding = None
    if weight.fp8_activations and block_m > MAX_ROWS_ROUNDED_IN_LOOP:
        rounded = quantize_activations(launcher, activations, block_m, num_reserved_floats)
        normed = None if norm is None else norm.weighted
        next_input = out if weight.gated else normed
        rounding, rounded_output = plan_rounded_output(launcher, next_input, rounded, num_m_blocks, num_reserved_floats)

    arguments = {
        "x": activations if rounded is None else rounded.data,
        "x_scales": None if rounded is None else rounded.scales,
        "K": activations.shape[1],
        "FP8_ACTIVATIONS": weight.fp8_activations,
        "square_sums": x.square_sums if isinstance(x, DeferredNorm) else launcher.scratch,
        "norm_width": len(x.weight) if isinstance(x, DeferredNorm) else 0,
        "eps": float(x.eps) if isinstance(x, DeferredNorm) else 0.0,
        "completes_norm": int(isinstance(x, DeferredNorm)),
        "weight": weight.data,
        "BLOCK_K": step_inputs(weight),
        "channel_scales": None if is_block_scaled(weight) else weight.scales,
        "block_scales": weight.scales if is_block_scaled(weight) else None,
        **four_bit.group_arguments(weight.groups),
        "bias": weight.bias,
        "activation": None if weight.activation == SILU else tuple(map(float, weight.activation)),
        "out": launcher.scratch if weight.gated else out,
        "gated_out": out if weight.gated else activations,
        "gated": int(weight.gated),
        "rounding": rounding,
        "rounds_output": int(rounded_output is not None),
    }
    return arguments, rounded_output


def _gather_columns(
    launcher: TritonLauncher, x: Tensor, order: Tensor, routing: ExpertRouting | None, num_reserved_floats: int
) -> Tensor:
    """`x` in a weight's order of inputs, at the end of scratch memory. With experts, it has a row for each pair."""
    num_rows = len(x) if routing is None else routing.topk_ids.numel()
    width = order.shape[-1]
    num_floats = num_rows * width // 2
    launcher.require_scratch(num_reserved_floats + num_floats, f"{num_rows} rows of {width} reordered activations")
    gathered = launcher.scratch[-num_floats:].view(torch.bfloat16).view(num_rows, width)
    launcher(
        _gather_columns_kernel,
        (num_rows, triton.cdiv(width, GATHER_BLOCK_SIZE.value)),
        x=x,
        order=order,
        topk_ids=None if routing is None else routing.topk_ids,
        out=gathered,
        pairs_per_row=num_rows // len(x),
        x_width=x.shape[1],
        K=width,
    )
    return gathered


@triton.jit(do_not_specialize=["topk_ids", "pairs_per_row"])
def _gather_columns_kernel(
    x: tl.tensor,
    order: tl.tensor,  # [K], or [num_experts, K]
    topk_ids: tl.tensor,
    out: tl.tensor,
    pairs_per_row: tl.tensor,
    x_width: tl.tensor,
    K: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    pair = tl.program_id(0).to(tl.int64)
    if topk_ids is not None:
        order += tl.maximum(tl.load(topk_ids + pair), 0) * K  # A padding row has no expert.
    columns = tl.program_id(1) * GATHER_BLOCK_SIZE + tl.arange(0, GATHER_BLOCK_SIZE)
    sources = tl.load(order + columns, mask=columns < K, other=0)
    tl.store(out + pair * K + columns, tl.load(x + pair // pairs_per_row * x_width + sources), mask=columns < K)


@triton.jit
def accumulate_step(
    acc: tl.tensor,
    k_step: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    weight: tl.tensor,
    block_scales: tl.tensor,
    groups: tl.tuple,  # the tiles' first steps, and the scales and zero points, which only a 4-bit weight has
    N: tl.tensor,
    BLOCK_K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    FP8_ACTIVATIONS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Adds one step along K to `acc` [BLOCK_N, BLOCK_M]. `weight` is the pointers for step 0.

    If `x` has scales, `rows` must lie within its padded rows. Otherwise those from `M` on are read as zeros.
    """
    columns = tl.arange(0, BLOCK_K)[:, None]
    if x_scales is None:
        x += rows.to(tl.int64)[None, :] * K + columns
        x_mask = (rows < M)[None, :] & (columns + k_step * BLOCK_K < K)
        activations = tl.load(x + k_step * BLOCK_K, mask=x_mask, other=0.0)
    else:
        first_row = tl.cdiv(M, acc.shape[1]) * acc.shape[1] * k_step
        activations = tl.load(x + first_row * BLOCK_K + (rows[None, :] * BLOCK_K + columns))
        row_scales = tl.load(x_scales + first_row + rows)

    weights = load_weights(weight, k_step, acc.shape[0])
    if GROUP_SIZE is not None:
        first_steps, group_scales, zero_points = groups
        weights = four_bit.widen(weights, first_steps + k_step, group_scales, zero_points, GROUP_SIZE, SCALE_TYPE)
    if block_scales is not None:
        scales = load_scales(block_scales + k_step * N, N, acc.shape[0])

    if FP8_ACTIVATIONS:
        if x_scales is None:
            activations, row_scales = quantize_block(activations, ARCH)
        product = dot_fp8(weights, activations, ARCH)
        if block_scales is not None:
            product *= scales[:, None]
        acc = tl.fma(product, row_scales[None, :], acc)
    elif block_scales is None:
        acc = dot(decode_fp8(weights, ARCH), activations, acc)
    else:
        product = dot(decode_fp8(weights, ARCH), activations, tl.full(acc.shape, 0, tl.float32))
        acc = tl.fma(product, scales[:, None], acc)
    return acc
