"""The sizes of each family's random model. They replace those of its case in tests/support/family_cases.

Each has the widths of the model that its comment names, with layers enough for about 200 million active weights. Most
mixtures have far fewer experts than the real model, so that writing one takes seconds.
"""

from typing import Any, NamedTuple

VOCAB_SIZE = 6144  # which gives the LM head about its usual share of a model
SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"


class FamilyRow(NamedTuple):
    case: str
    sizes: dict[str, Any]


def row(
    case: str, layers: int, hidden: int, intermediate: int, heads: tuple[int, int, Any], **other_sizes: Any
) -> FamilyRow:
    """`heads` is the query heads, the KV heads and their width, or `...` if the family has no such key."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
    }
    return FamilyRow(case, sizes | other_sizes)


QWEN3_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_5_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "mlp_only_layers": [],
}
GATED_DELTA = {
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SIGMOID_EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
GEMMA4 = {"layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 1024, "global_head_dim": 512}
GEMMA4_EXPERTS = {"num_experts": 12, "top_k_experts": 8, "moe_intermediate_size": 704, "num_global_key_value_heads": 2}
GEMMA4_E2B = {
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
PARTIAL_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}

LLAMA_1B = row("llama", 4, 2048, 8192, (32, 8, 64))  # Llama-3.2-1B
FAMILY_ROWS = {
    "mistral": row("mistral", 1, 4096, 14336, (32, 8, 128)),  # 7B
    "mixtral": row("mixtral", 2, 2048, 7168, (16, 4, 128), num_local_experts=3),  # 8x7B, half as wide
    "qwen2": row("qwen2", 3, 2048, 11008, (16, 2, 128)),  # Qwen2.5-3B
    "qwen3": row("qwen3", 4, 2048, 6144, (16, 8, 128)),  # 1.7B, and Qwen3-VL-2B
    "qwen3-moe": row("qwen3-moe", 3, 2048, 6144, (32, 4, 128), **QWEN3_EXPERTS),  # 30B-A3B, and its VL model
    "qwen3.5": row("qwen3.5-text-odd", 4, 2048, 6144, (8, 2, 256), **GATED_DELTA),  # 2B, with 4B's state
    "qwen3-next": row("qwen3-next", 4, 2048, 5120, (16, 2, 256), **GATED_DELTA, **QWEN3_5_EXPERTS),  # 80B-A3B
    "deepseek-v3": row("deepseek-v3", 2, 2048, 10944, (32, 32, ...), **LATENT, **SIGMOID_EXPERTS),  # V2-Lite's MLPs
    "glm-4.5": row(
        "glm-4.5", 1, 4096, 10944, (96, 8, 128), **SIGMOID_EXPERTS | {"n_routed_experts": 8}, first_k_dense_replace=0
    ),  # Air
    "minimax-m2": row(
        "minimax-m2", 1, 3072, 1536, (48, 8, 128), num_local_experts=16, num_experts_per_tok=8, rotary_dim=64
    ),
    "granite": row("granite", 3, 2048, 8192, (32, 8, 64)),  # 3.1 2B
    "granite-moe": row("granite-moe", 8, 1536, 512, (24, 8, 64), num_local_experts=12, num_experts_per_tok=8),  # 3B
    "granite4": row("granite4", 3, 2560, 8192, (40, 8, 64), shared_intermediate_size=8192, layer_types=[FULL] * 3),
    "smollm3": row("smollm3", 3, 2048, 11008, (16, 4, 128)),  # 3B
    "olmo2": row("olmo2", 3, 2048, 8192, (16, 16, 128)),  # 1B
    "phi3": row("phi3", 2, 3072, 8192, (32, 32, ...), sliding_window=2047),  # mini
    "phi4": row("phi4-mini", 2, 3072, 8192, (24, 8, ...), rope_parameters=PARTIAL_ROTARY),  # mini
    "gemma3": row("gemma3-text-odd", 3, 2560, 10240, (8, 4, 256), sliding_window=1024),  # 4B
    "gemma4": row("gemma4-text", 3, 2560, 10240, (8, 2, 256), **GEMMA4),  # 31B, half as wide
    "gemma4-e2b": row("gemma4-e2b", 5, 1536, 6144, (8, 1, 256), **GEMMA4_E2B),
    "gemma4-moe": row("gemma4-moe", 3, 2816, 2112, (16, 8, 256), **GEMMA4, **GEMMA4_EXPERTS),  # 26B-A4B
    "gpt-oss": row(
        "gpt-oss", 2, 2880, 2880, (64, 8, 64), num_experts_per_tok=4, experts_per_token=4, sliding_window=128
    ),  # 20B
    "llama4": row(
        "llama4-scout", 2, 2560, 4096, (20, 4, 128), num_local_experts=3, attention_chunk_size=8192
    ),  # Scout, half as wide
}
