"""Qwen2, Qwen3 and Qwen3-MoE."""

from family_harness import UNALIGNED, FamilyCase

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}

CASES = {
    "qwen2": FamilyCase("qwen2", is_variant=True),
    "qwen2-odd-window": FamilyCase("qwen2", UNALIGNED | WINDOW, features_off=({"use_sliding_window": False},)),
    "qwen3": FamilyCase("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-odd-yarn": FamilyCase("qwen3", UNALIGNED | {"rope_parameters": YARN}, is_variant=True),
    "qwen3-moe": FamilyCase("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, features_off=({"norm_topk_prob": False},)),
    "qwen3-moe-one-dense-layer": FamilyCase("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, is_variant=True),
}
