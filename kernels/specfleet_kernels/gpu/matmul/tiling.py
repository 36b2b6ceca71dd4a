"""How a product of activations [M, K] and a weight [N, K] is cut into programs.

K is split by the weight's shape alone, because that decides the bits. The tile and the way that the splits are dealt to
programs follow the number of rows, and leave the bits alone.

Each program reads its rows and its weights through the L2 cache, so a larger tile moves fewer bytes in all. The tiles
are therefore as large as the registers allow, and it is the splits of K that make enough programs to fill the card.
"""

from typing import NamedTuple

from specfleet_kernels.gpu.launcher import NUM_SMS
from specfleet_kernels.gpu.matmul.packing import TILE_N, is_block_scaled
from specfleet_kernels.gpu.toolchain import HOPPER
from specfleet_kernels.interface import PackedWeight
from specfleet_kernels.math_utils import cdiv

TARGET_PROGRAMS = 256  # about two for each SM
TARGET_PROGRAMS_FOR_LARGE_WEIGHTS = 384  # about three
LARGE_WEIGHT_TILES = 8192  # 64 MiB
MAX_RESIDENT_PROGRAMS = 5 * NUM_SMS  # of four stages
MIN_PROGRAMS_TO_FILL = 128  # Splitting K to use the last few SMs would cost more than they add.
MAX_K_SPLITS = 8
MAX_REGISTERS = 255  # of a thread


class LinearTiling(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    split_k: bool = True  # whether each split of K has its own program
    loops_over_splits: bool = False  # whether one program takes them all in turn, with a second accumulator

    def num_tiles(self, num_rows: int, out_features: int) -> int:
        return cdiv(num_rows, self.block_m) * cdiv(out_features, self.block_n)


# A product takes the first of these that holds its rows, or else the last.
TILINGS = (
    LinearTiling(block_m=8, block_n=64, num_warps=4, num_stages=4),
    LinearTiling(block_m=16, block_n=64, num_warps=4, num_stages=4),
    LinearTiling(block_m=32, block_n=64, num_warps=4, num_stages=4),
    LinearTiling(block_m=64, block_n=128, num_warps=8, num_stages=3),
    LinearTiling(block_m=128, block_n=128, num_warps=8, num_stages=3),
)
# One accumulator of this size takes half the registers, and only Hopper has the shared memory.
WIDE_TILING = LinearTiling(block_m=128, block_n=256, num_warps=8, num_stages=3, split_k=False)


def choose_steps_per_split(num_n_tiles: int, num_k_steps: int) -> int:
    """The steps in each split of K but the last. This decides the bits, so it must not depend on the number of rows."""
    is_large = num_n_tiles * num_k_steps >= LARGE_WEIGHT_TILES
    target_programs = TARGET_PROGRAMS_FOR_LARGE_WEIGHTS if is_large else TARGET_PROGRAMS
    num_splits = min(cdiv(target_programs, num_n_tiles), MAX_K_SPLITS)
    return max(cdiv(num_k_steps, num_splits), 2)


def choose_tiling(num_rows: int, weight: PackedWeight, num_splits: int, arch: int) -> LinearTiling:
    num_n_tiles = len(weight.data)
    largest = TILINGS[-1]
    tiling = next((tiling for tiling in TILINGS if num_rows <= tiling.block_m), largest)
    if tiling.block_m <= 16 and weight.groups is not None:
        return tiling._replace(num_stages=6)  # A step has half the bytes, so it takes more to keep memory busy.
    if tiling.block_m <= 16 and num_n_tiles > MAX_RESIDENT_PROGRAMS:
        # Fewer stages make room for more programs. Otherwise the few that had to wait for room would run alone.
        return tiling._replace(num_stages=3)
    if tiling != largest:
        return tiling

    def fills_card(candidate: LinearTiling) -> bool:
        return candidate.num_tiles(num_rows, num_n_tiles * TILE_N.value) >= MIN_PROGRAMS_TO_FILL

    if arch == HOPPER:
        if num_splits == 1 and _fits_wide_tiling(weight) and fills_card(WIDE_TILING):
            return WIDE_TILING
        tiling = tiling._replace(num_stages=4)
    if num_splits > 1 and fills_card(tiling):
        tiling = tiling._replace(split_k=False, loops_over_splits=True)
    return tiling


def choose_register_limit(weight: PackedWeight, arch: int) -> int | None:
    """None lets the assembler choose. For these products on Blackwell, it would stop at 128 registers and spill."""
    if arch > HOPPER and is_block_scaled(weight) and not weight.fp8_activations:
        return MAX_REGISTERS
    return None


def _fits_wide_tiling(weight: PackedWeight) -> bool:
    """Any other weight would spill registers. A product that scales each step takes a second accumulator."""
    is_fp8 = weight.scales is not None and weight.groups is None
    return is_fp8 and not is_block_scaled(weight) and not weight.fp8_activations
