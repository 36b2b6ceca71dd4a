"""The gated delta layer's kernels, at the sizes of Qwen3.5-27B and of a small model."""

from functools import partial

import torch

from gpu_cases import FEW_ROW_COUNTS, CompileCase, bf16, empty_metadata
from specfleet_kernels.gpu.gated_delta import gated_delta
from specfleet_kernels.interface import WIDTH_ALIGNMENT
from specfleet_kernels.recurrent import CONV_WIDTH, STATE_BLOCK_SIZE, GatedDeltaWeights, RecurrentState, state_layout

KERNELS = {"_convolve_kernel": 1, "_delta_rule_kernel": 1, "_norm_and_log_kernel": 1}


def cases(arch):
    yield CompileCase(partial(launch_gated_delta, state_layout(16, 48, 128)), KERNELS)
    yield CompileCase(partial(launch_gated_delta, state_layout(1, 2, 64)), KERNELS, slow=True)


def launch_gated_delta(layout, launcher):
    num_heads = layout.num_value_heads
    conv = torch.empty(layout.num_conv_heads, CONV_WIDTH, layout.head_dim)
    weights = GatedDeltaWeights(layout, conv, torch.empty(num_heads, 2), torch.empty(layout.head_dim), 1e-6)
    for count in FEW_ROW_COUNTS:
        qkvz = torch.empty(count, layout.num_conv_heads + num_heads, layout.head_dim)
        ba = torch.empty(count, 2, WIDTH_ALIGNMENT)
        state = RecurrentState(torch.empty(2, count, STATE_BLOCK_SIZE), first_block=count - 1)
        metadata = empty_metadata(count, count, count)
        gated_delta(launcher, qkvz, ba, weights, metadata, state, bf16(count, num_heads * layout.head_dim))
