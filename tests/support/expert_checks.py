"""What every back end must do for a mixture of experts. Subclass `ExpertChecks` beside a `kernels` fixture."""

from dataclasses import replace

import pytest
import torch

from kernel_checks import REFERENCE, all_scalings, empty_norm, ints, normal, run_norm, same_norm, stored
from specfleet_kernels.interface import DeferredNorm, ExpertRouting, GatedSharedExpert, RoutingRules

WIDTH = 192
INNER = 64

BIASES = normal(512, seed=2) * 0.2
# For each: the experts, how many are chosen, whether their scores are renormalised, and the rules.
ROUTERS = {
    "deepseek": (256, 8, True, RoutingRules(sigmoid=True, correction_biases=BIASES, num_groups=8, top_k_groups=4)),
    "odd groups": (15, 5, False, RoutingRules(sigmoid=True, correction_biases=BIASES, num_groups=5, top_k_groups=2)),
    "kimi": (384, 8, True, RoutingRules(sigmoid=True, correction_biases=BIASES, remainder_offset=512)),
    "llama4": (16, 1, False, RoutingRules(sigmoid=True)),
    "biased and scaled": (40, 4, True, RoutingRules(logit_biases=BIASES * 5, expert_scales=BIASES + 1)),
}


def route(kernels, logits, experts, top_k, renormalize=True, tree_masks=None, rules=None):
    rows = len(logits)
    device = kernels.device
    ids, counts, expert_pairs = (
        torch.full(shape, 2**30, dtype=torch.int32, device=device)
        for shape in [(rows, top_k), (experts,), (experts, rows)]
    )
    routing = ExpertRouting(
        renormalize, 0.5, ids, torch.full((rows, top_k), torch.nan, device=device), counts, expert_pairs
    )
    if rules:
        tensors = {name: value.to(device) for name, value in vars(rules).items() if torch.is_tensor(value)}
        routing = replace(routing, rules=replace(rules, **tensors))
    kernels.route_to_experts(logits.to(device), ints(kernels, tree_masks or [1] * rows), routing)
    return routing


def run_mixture(kernels, x, logits, quantized, experts=3, top_k=2):
    """Returns the sum, and the norm that was filled from it."""
    device = kernels.device
    rows = len(x)
    normed = run_norm(REFERENCE, x)
    normed = DeferredNorm(
        normed.weight.to(device), normed.eps, normed.weighted.to(device), normed.square_sums.to(device)
    )
    routing = route(kernels, logits, experts, top_k)
    norm = empty_norm(kernels, rows, WIDTH)
    out = x.to(device, copy=True)
    inner = torch.full((rows * top_k, INNER), torch.nan, dtype=torch.bfloat16, device=device)
    expert_outputs = torch.full((rows * top_k, WIDTH), torch.nan, device=device)
    for source, target, shape in ((normed, inner, (2 * INNER, WIDTH)), (inner, expert_outputs, (WIDTH, INNER))):
        matrices = (stored(normal(*shape, seed=seed) * shape[1] ** -0.5, quantized) for seed in range(experts))
        kernels.expert_linear(source, kernels.pack_experts(matrices, experts, target is inner), routing, target)
    kernels.combine_experts(expert_outputs, routing, out, norm)
    return out.cpu(), norm


class ExpertChecks:
    @pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(5, 2, True), (70, 8, False), (4, 4, True)])
    def test_routing_matches_the_reference_with_ties_and_padding(self, kernels, experts, top_k, renormalize):
        logits = (normal(6, 128) * 2).round()
        tree_masks = [1, 1, 0, 5, 1, 1]
        logits[:, experts:] = 50
        logits[4] = 0
        actual, reference = (route(k, logits, experts, top_k, renormalize, tree_masks) for k in (kernels, REFERENCE))
        for name in ("topk_ids", "topk_weights", "expert_num_pairs", "expert_pairs"):
            torch.testing.assert_close(getattr(actual, name).cpu(), getattr(reference, name), rtol=1e-5, atol=0)

    def test_a_row_of_nan_or_infinite_logits_still_gets_distinct_experts(self, kernels):
        logits = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 64)
        assert route(kernels, logits, 5, 2).topk_ids.tolist() == [[0, 1]] * 3

    @pytest.mark.parametrize("router", ROUTERS)
    def test_each_kind_of_router_matches_the_reference(self, kernels, router):
        experts, top_k, renormalize, rules = ROUTERS[router]
        logits = normal(4, 1024) * 2
        logits[3] = 0  # This leaves the choice to the biases, or else to the ids.
        actual, reference = (route(k, logits, experts, top_k, renormalize, None, rules) for k in (kernels, REFERENCE))
        for name in ("topk_ids", "topk_weights", "expert_num_pairs"):
            torch.testing.assert_close(getattr(actual, name).cpu(), getattr(reference, name), rtol=1e-5, atol=0)

    def test_nan_logits_and_biases_still_give_distinct_experts_from_the_first_groups(self, kernels):
        nans = torch.full((1, 64), torch.nan)
        rules = RoutingRules(sigmoid=True, correction_biases=nans[0], num_groups=4, top_k_groups=2)
        routing = route(kernels, nans, 8, 3, rules=rules)
        assert routing.topk_ids.tolist() == [[0, 1, 2]]
        assert routing.topk_weights.tolist() == [[0, 0, 0]]

    @pytest.mark.parametrize("weights_on_inputs", [False, True])
    def test_combining_adds_a_gated_shared_expert_and_weighs_each_pair_once(self, kernels, weights_on_inputs):
        device = kernels.device
        logits = normal(3, 128)
        shared_outputs = normal(3, WIDTH, seed=1)
        expert_outputs = normal(3, 2, WIDTH, seed=2)
        shared = GatedSharedExpert(shared_outputs.to(device), logits.to(device), gate_column=64)
        routing = replace(route(kernels, logits, 5, 2), weights_on_inputs=weights_on_inputs, shared_expert=shared)
        out = torch.ones(3, WIDTH, device=device)
        kernels.combine_experts(expert_outputs.flatten(0, 1).to(device), routing, out)

        weights = 1 if weights_on_inputs else routing.topk_weights.cpu()[..., None]
        expected = 1 + (expert_outputs * weights).sum(1) + shared_outputs * logits[:, 64:65].sigmoid()
        torch.testing.assert_close(out.cpu(), expected)

    @all_scalings
    def test_a_mixture_matches_the_reference_and_gives_a_row_the_same_bits_among_any_others(self, kernels, quantized):
        x = normal(26, WIDTH)
        logits = normal(26, 64, seed=1)
        logits[:, 1] += 9  # so that one expert's rows make several blocks
        whole, _ = run_mixture(kernels, x, logits, quantized)
        torch.testing.assert_close(whole, run_mixture(REFERENCE, x, logits, quantized)[0], rtol=0, atol=5e-3)
        for count in (1, 18):
            few, norm = run_mixture(kernels, x[-count:], logits[-count:], quantized)
            assert torch.equal(few, whole[-count:]), count
        assert same_norm(norm, run_norm(kernels, few))
