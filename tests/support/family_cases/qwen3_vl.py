"""Qwen3-VL and Qwen3-VL-MoE."""

from family_harness import FamilyCase

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
WRAPPER = {"vision_config": VISION | {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": [0]}}
MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}


CASES = {
    "qwen3-vl": FamilyCase(
        "qwen3_vl",
        {"rope_parameters": MROPE, "tie_word_embeddings": True},
        WRAPPER | {"tie_word_embeddings": True},
    ),
    "qwen3-vl-moe": FamilyCase("qwen3_vl_moe", EXPERTS | {"rope_parameters": MROPE}, WRAPPER),
}
