"""The grouped matrix product of a mixture of experts, with the arithmetic and the weight layout of `linear`.

Each expert's pairs are cut into blocks, and the grid is (blocks of pairs, tiles of N). It has room for the most blocks
that any routing can make, and a program finds its own block from the counts, so the host decides nothing. One program
sums the whole of K, in order.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_trigger, pdl_wait
from specfleet_kernels.gpu.matmul.activations import round_output
from specfleet_kernels.gpu.matmul.epilogue import add_bias, load_scales, output_offsets, store_activated
from specfleet_kernels.gpu.matmul.operands import accumulate_step, prepare_operands
from specfleet_kernels.gpu.matmul.packing import TILE_N, first_steps_of_tiles, stored_width, weight_pointers
from specfleet_kernels.gpu.matmul.routing import BLOCK_EXPERTS
from specfleet_kernels.gpu.norm import inverse_rms
from specfleet_kernels.interface import DeferredNorm, ExpertRouting, PackedWeight

SMALL_BLOCK_M = 16
LARGE_BLOCK_M = 64
NUM_STAGES_BY_BLOCK_M = {SMALL_BLOCK_M: 5, LARGE_BLOCK_M: 3}


def expert_linear(
    launcher: TritonLauncher, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
) -> None:
    num_rows, top_k = routing.topk_ids.shape
    num_pairs = num_rows * top_k
    num_experts, num_n_tiles = weight.data.shape[:2]
    block_m = SMALL_BLOCK_M if num_pairs <= num_experts * SMALL_BLOCK_M else LARGE_BLOCK_M
    max_num_blocks = min(num_pairs, num_experts + num_pairs // block_m)
    operands, rounded_output = prepare_operands(launcher, x, weight, out, block_m, max_num_blocks, routing=routing)
    is_norm = isinstance(x, DeferredNorm)
    pairs_per_row = top_k if is_norm else 1
    is_gathered = weight.groups is not None and weight.groups.input_order is not None

    # Blocks that read the same weights are adjacent, so they share them through the L2 cache.
    launcher(
        _expert_linear_kernel,
        (max_num_blocks, num_n_tiles),
        **operands,
        expert_num_pairs=routing.expert_num_pairs,
        expert_pairs=routing.expert_pairs,
        num_experts=num_experts,
        num_rows=num_rows,
        num_pairs=num_pairs,
        pair_weights=routing.topk_weights if routing.weights_on_inputs and is_norm else None,
        pairs_per_row=1 if is_gathered else pairs_per_row,
        top_k=top_k,
        N=num_n_tiles * TILE_N.value,
        BLOCK_M=block_m,
        NUM_STAGES=NUM_STAGES_BY_BLOCK_M[block_m],
    )
    launcher.handover = rounded_output


@triton.jit(
    do_not_specialize=[
        "expert_num_pairs",
        "expert_pairs",
        "num_experts",
        "num_rows",
        "num_pairs",
        "pair_weights",
        "pairs_per_row",
        "top_k",
        "completes_norm",
        "gated",
        "rounds_output",
    ]
)
def _expert_linear_kernel(
    x: tl.tensor,  # bfloat16 [num_pairs // pairs_per_row, K], or the bytes from `quantize_activations`
    x_scales: tl.tensor,  # the scales of those bytes, or None
    square_sums: tl.tensor,
    norm_width: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    channel_scales: tl.tensor,  # [num_experts, N], or None
    block_scales: tl.tensor,  # [num_experts, num_k_steps, N], or None
    group_scales: tl.tensor,  # words, for a 4-bit weight
    zero_points: tl.tensor,
    bias: tl.tensor,  # [num_experts, N], or None
    activation: tl.tuple,
    rounding: tl.tuple,  # see `round_output`
    out: tl.tensor,  # float32 [num_pairs, N]
    gated_out: tl.tensor,  # bfloat16 [num_pairs, N // 2]
    expert_num_pairs: tl.tensor,
    expert_pairs: tl.tensor,  # [num_experts, num_rows]
    num_experts: tl.tensor,
    num_rows: tl.tensor,
    num_pairs: tl.tensor,
    pair_weights: tl.tensor,  # [num_pairs], if they multiply the inputs
    pairs_per_row: tl.tensor,
    top_k: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    completes_norm: tl.tensor,
    gated: tl.tensor,
    rounds_output: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    FP8_ACTIVATIONS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait(ARCH)
    expert, block_start = _find_block(expert_num_pairs, num_experts, BLOCK_M)
    if expert >= num_experts:
        return

    indices = block_start + tl.arange(0, BLOCK_M)
    pair_pointers = expert_pairs + expert * num_rows + indices
    pairs = tl.load(pair_pointers, mask=indices < tl.load(expert_num_pairs + expert), other=num_pairs)
    num_k_steps = (K + BLOCK_K - 1) // BLOCK_K
    first_feature = expert.to(tl.int64) * N
    weight += first_feature * num_k_steps * stored_width(weight.dtype.element_ty)
    weight = weight_pointers(weight, N // TILE_N, num_k_steps, TILE_N, ARCH)
    first_steps = first_feature // TILE_N * num_k_steps + first_steps_of_tiles(N // TILE_N, num_k_steps, TILE_N)
    groups = (first_steps, group_scales, zero_points)
    M = num_pairs // pairs_per_row
    rows = pairs // pairs_per_row
    if x_scales is not None:  # Rounded rows are read without a mask, so the block's unused pairs take the last row.
        rows = tl.minimum(rows, M - 1)
    if block_scales is not None:
        block_scales += first_feature * num_k_steps

    acc = tl.full((TILE_N, BLOCK_M), 0, tl.float32)
    for k_step in tl.range(num_k_steps, num_stages=NUM_STAGES):
        acc = accumulate_step(
            acc,
            k_step,
            x,
            x_scales,
            rows,
            M,
            K,
            weight,
            block_scales,
            groups,
            N,
            BLOCK_K,
            GROUP_SIZE,
            SCALE_TYPE,
            FP8_ACTIVATIONS,
            ARCH,
        )
    pdl_trigger(ARCH)

    result = tl.trans(acc)
    if channel_scales is not None:
        result *= load_scales(channel_scales + first_feature, N, TILE_N)[None, :]
    if completes_norm != 0:
        result *= inverse_rms(square_sums, pairs // top_k, num_rows, norm_width, eps)
    if pair_weights is not None:
        result *= tl.load(pair_weights + pairs, mask=pairs < num_pairs, other=0.0)[:, None]
    if bias is not None:
        result = add_bias(result, bias + first_feature, gated, N)
    if gated != 0:
        store_activated(result, activation, gated_out, pairs, num_pairs, N)
    else:
        offsets, mask = output_offsets(result, pairs, num_pairs, N)
        tl.store(out + offsets, result, mask=mask)
    if rounding is not None:
        round_output(rounding, rounds_output, pairs, num_pairs, N, gated, TILE_N, ARCH)


@triton.jit
def _find_block(
    expert_num_pairs: tl.tensor, num_experts: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's expert, which is past the last one if it has no work, and its start among that expert's pairs."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    count_pointers = expert_num_pairs + experts
    counts = tl.load(count_pointers, mask=experts < num_experts, other=0)
    num_blocks = (counts + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(num_blocks) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    block = tl.program_id(0) - tl.sum(tl.where(is_earlier, num_blocks, 0))
    return expert, block * BLOCK_M
