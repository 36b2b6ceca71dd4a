"""Llama, Mistral and Mixtral."""

from family_harness import FamilyCase

CASES = {
    "llama": FamilyCase("llama", {"residual_multiplier": 1.0, "norm_topk_prob": False}),  # with harmless stray keys
    "mistral": FamilyCase("mistral", {"sliding_window": None}, is_variant=True),
    "mistral-window": FamilyCase("mistral", {"sliding_window": 70}, features_off=({"sliding_window": None},)),
    "mixtral": FamilyCase("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 2}),
}
