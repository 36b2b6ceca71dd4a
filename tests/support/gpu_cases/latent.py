"""Latent attention and the kernels around it, and the routers of the families that came with it."""

import itertools
from functools import partial

import torch

from gpu_cases import FEW_ROW_COUNTS, CompileCase, bf16, empty_metadata, float_view, view
from specfleet_kernels.gpu.attention.paged import PagedAttention
from specfleet_kernels.gpu.latent.cache import copy_latent_slots, latent_rope_and_cache
from specfleet_kernels.gpu.latent.head_linear import head_linear
from specfleet_kernels.gpu.matmul.routing import combine_experts, route_to_experts
from specfleet_kernels.interface import ExpertRouting, GatedSharedExpert, PackedWeight, RoutingRules
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentQueries, LatentTransform, tile_head_weights
from specfleet_kernels.reference.latent import allocate_latent_cache, zeros_on

HEAD_COUNTS = (1, 16, 24)


def attention_cases(arch):
    """The real width takes long to compile, so a quick run does that only for Hopper."""
    kernels = {"_work_list_kernel": 1, "_paged_attention_kernel": 1}
    for latent_dim, fp8 in itertools.product((512, 64), (True, False)):
        is_usual = (arch, latent_dim, fp8) == (90, 512, True)
        if is_usual or latent_dim == 512 or arch == 90:
            yield CompileCase(partial(launch_attention, latent_dim=latent_dim, fp8=fp8), kernels, slow=not is_usual)


def cases(arch):
    for dtype, shape in ((torch.float32, (512, 128)), (torch.bfloat16, (128, 512))):  # to latents, and from them
        yield CompileCase(partial(launch_head_linear, dtype=dtype, shape=shape), {"_head_linear_kernel": 1})
    for fp8 in (True, False):
        writers = {"_latent_rope_and_cache_kernel": 1, "_copy_latent_slots_kernel": 1}
        yield CompileCase(partial(launch_cache_writes, fp8=fp8), writers, slow=arch != 90 or not fp8)
    routers = {"_choose_experts_kernel": 3, "_group_by_expert_kernel": 1, "_combine_kernel": 2}
    yield CompileCase(launch_routers, routers, slow=arch != 90)


def launch_attention(launcher, latent_dim, fp8):
    attention = PagedAttention(launcher, torch.device("cpu"))
    cache = allocate_latent_cache(zeros_on("cpu"), 2, 1, latent_dim, fp8)
    for num_rows, num_heads in itertools.product(FEW_ROW_COUNTS, HEAD_COUNTS):
        out = bf16(num_rows, num_heads, latent_dim)
        queries = LatentQueries(out, torch.empty(num_rows, num_heads, ROTARY_KEY_DIM))
        attention.latent(queries, empty_metadata(num_rows, num_rows, num_rows), cache, 1, 1, out)


def launch_head_linear(launcher, dtype, shape):
    num_outputs, num_inputs = shape
    for num_rows, num_heads in itertools.product(FEW_ROW_COUNTS, HEAD_COUNTS):
        weight = PackedWeight(tile_head_weights(bf16(num_heads, num_outputs, num_inputs)), None, gated=False)
        x = torch.empty(num_rows, num_heads, num_inputs, dtype=dtype)
        head_linear(launcher, x, weight, bf16(num_rows, num_heads, num_outputs))


def launch_cache_writes(launcher, fp8):
    for num_rows, num_heads in itertools.product(FEW_ROW_COUNTS, HEAD_COUNTS):
        cache = allocate_latent_cache(zeros_on("cpu"), 2, num_rows, 512, fp8)
        kv = torch.empty(num_rows, 512 + ROTARY_KEY_DIM)
        queries = torch.empty(num_rows, num_heads, ROTARY_KEY_DIM)
        metadata = empty_metadata(num_rows, 1, 1)
        latent_rope_and_cache(launcher, kv, queries, LatentTransform(kv, 1e-6, kv), metadata, cache, 1, queries)
        copy_latent_slots(launcher, cache, view(num_rows), view(num_rows))


def launch_routers(launcher):
    vector = torch.empty(256)
    all_rules = (
        RoutingRules(sigmoid=True, correction_biases=vector, num_groups=8, top_k_groups=4),
        RoutingRules(sigmoid=True, correction_biases=vector, remainder_offset=256),
        RoutingRules(sigmoid=True),
        RoutingRules(logit_biases=vector, expert_scales=vector),
    )
    for num_rows, rules, weights_on_inputs in itertools.product(FEW_ROW_COUNTS, all_rules, (False, True)):
        logits = torch.empty(num_rows, 512)
        out = torch.empty(num_rows, 128)
        shared_expert = None if weights_on_inputs else GatedSharedExpert(out, logits, gate_column=256)
        buffers = (view(num_rows, 8), float_view(num_rows, 8), view(256), view(256, num_rows))
        routing = ExpertRouting(True, 1, *buffers, rules, weights_on_inputs, shared_expert)
        route_to_experts(launcher, logits, view(num_rows), routing)
        combine_experts(launcher, torch.empty(num_rows * 8, 128), routing, out, None)
