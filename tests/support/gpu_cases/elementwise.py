"""The kernels that use no tensor cores and no KV cache: embedding, norms, weight quantisation and sampling."""

import itertools

import torch

from gpu_cases import FEW_ROW_COUNTS, CompileCase, bf16, empty_deferred_norm, float_view, view
from specfleet_kernels.gpu.activation import activate
from specfleet_kernels.gpu.embed import embed
from specfleet_kernels.gpu.matmul.quantize import quantize_weight
from specfleet_kernels.gpu.norm import add_normalized, deferred_norm
from specfleet_kernels.gpu.sampling.logprobs import compute_logprobs
from specfleet_kernels.gpu.sampling.process_logits import process_logits
from specfleet_kernels.gpu.sampling.sample import sample
from specfleet_kernels.gpu.soft_cap import soft_cap
from specfleet_kernels.interface import (
    GELU_TANH,
    MAX_LOGPROBS,
    MAX_SPAN_ROWS,
    LogitsRules,
    LogprobBuffers,
    SamplingMetadata,
)

WIDTHS = (64, 576, 4096, 8192, 16384)
LOGITS_WIDTH = 128256
VOCAB_SIZES = (1001, LOGITS_WIDTH)


def cases(arch):
    yield CompileCase(launch_embed_and_norm, {"_embed_kernel": 2, "_norm_kernel": 1})
    yield CompileCase(launch_post_norm_and_soft_cap, {"_add_normalized_kernel": 2, "_soft_cap_kernel": 1})
    yield CompileCase(launch_activate, {"_activate_kernel": 1})
    yield CompileCase(launch_quantize_weight, {"_quantize_weight_kernel": 1})
    yield CompileCase(launch_sample, {"_block_max_kernel": 1, "_scan_kernel": 1, "_choose_kernel": 1})
    yield CompileCase(launch_process_logits, {"_penalize_and_mask_kernel": 1, "_truncate_kernel": 1})
    yield CompileCase(launch_logprobs, {"_logprobs_kernel": 1})


def launch_embed_and_norm(launcher):
    for num_rows, width in itertools.product(FEW_ROW_COUNTS, WIDTHS):
        hidden_states = torch.empty(num_rows, width)
        for table in (bf16(1, width), bf16(2, width), bf16(2, width // 64, 64, 64)):
            embed(launcher, table, view(num_rows), hidden_states, 1)
        for row_indices in (None, view(num_rows)):
            deferred_norm(launcher, hidden_states, empty_deferred_norm(num_rows, width), row_indices)


def launch_post_norm_and_soft_cap(launcher):
    for num_rows, width in itertools.product(FEW_ROW_COUNTS, (256, 5376)):
        hidden_states = torch.empty(num_rows, width)
        soft_cap(launcher, hidden_states, 30)
        for scale, norm in ((1, None), (0.5, empty_deferred_norm(num_rows, width))):
            add_normalized(launcher, hidden_states, torch.empty(width), 1e-6, hidden_states, scale, norm)


def launch_activate(launcher):
    for num_rows, layer in itertools.product(FEW_ROW_COUNTS, (0, 1, 34)):
        ups = torch.empty(num_rows, 35 * 256)
        activate(launcher, torch.empty(num_rows, 256), ups, layer * 256, GELU_TANH, bf16(num_rows, 256))


def launch_quantize_weight(launcher):
    for width in WIDTHS:
        data = torch.empty(64, width, dtype=torch.uint8)
        quantize_weight(launcher, bf16(64, width), torch.empty(width), data, torch.empty(64))


def launch_sample(launcher):
    for num_rows, vocab_size, num_choices in itertools.product(FEW_ROW_COUNTS, VOCAB_SIZES, (1, 3)):
        sampling = SamplingMetadata(float_view(num_rows), float_view(num_rows), view(num_rows, 2))
        probs = float_view(num_rows, num_choices) if num_choices > 1 else None
        sample(launcher, torch.empty(num_rows, LOGITS_WIDTH), vocab_size, sampling, view(num_rows, num_choices), probs)


def launch_process_logits(launcher):
    for num_rows, vocab_size in itertools.product(FEW_ROW_COUNTS, VOCAB_SIZES):
        logits = torch.empty(num_rows, LOGITS_WIDTH)
        rules = LogitsRules(
            grammar_mask_index=view(num_rows),
            grammar_masks=view(num_rows),
            penalty_index=view(num_rows),
            logit_biases=logits,
            token_counts=logits.int(),
            draft_tokens=view(num_rows, MAX_SPAN_ROWS),
            penalties=float_view(num_rows, 3),
            top_ks=view(num_rows),
            max_logit_gaps=float_view(num_rows),
        )
        process_logits(launcher, logits, vocab_size, rules, logits)


def launch_logprobs(launcher):
    for num_rows, vocab_size in itertools.product(FEW_ROW_COUNTS, VOCAB_SIZES):
        buffers = LogprobBuffers(
            num_top_logprobs=view(num_rows),
            scored_ids=view(num_rows),
            listed_ids=view(num_rows, MAX_LOGPROBS),
            top_ids=view(num_rows, MAX_LOGPROBS),
            logprobs=float_view(num_rows, 1 + MAX_LOGPROBS),
            ranks=view(num_rows),
        )
        compute_logprobs(launcher, torch.empty(num_rows, LOGITS_WIDTH), vocab_size, view(num_rows), buffers)
