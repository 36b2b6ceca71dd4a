"""DeepSeek-V3, Kimi K2 and K2.5, GLM-4.5 and MiniMax-M2, which all route by sigmoid scores."""

from family_harness import UNALIGNED, FamilyCase

MIXTURE = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    "head_dim": ...,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
UNALIGNED_LATENT = {
    "hidden_size": 48,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": None,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 72,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK = LATENT | MIXTURE | {"rope_parameters": YARN}
KIMI = DEEPSEEK | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0, "rms_norm_eps": 1e-5}
KIMI_WRAPPER = {
    "vision_config": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    "projection_hidden_size": 16,
    "tie_word_embeddings": False,
}
GLM = MIXTURE | {"n_group": 1, "topk_group": 1, "attention_bias": True, "use_qk_norm": True}
MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 3, "num_key_value_heads": 2, "rotary_dim": 32}


def with_float32_routers(tensors):
    return {
        name: tensor.float() if name.endswith((".gate.weight", "e_score_correction_bias")) else tensor
        for name, tensor in tensors.items()
    }


def with_kimi_k25_names(tensors):
    """When it saves, transformers gives the text model's layers the name of the vision tower's blocks."""
    return {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in tensors.items()}


def as_deepseek_publishes(config):
    """Its config.json is written for its own code, and has keys that transformers does not know."""
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    return config | {
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "ep_size": 1,
    }


def as_kimi_k2_publishes(config):
    return as_deepseek_publishes(config) | {"model_type": "kimi_k2", "aux_loss_alpha": 0.001, "seq_aux": True}


def as_kimi_k25_publishes(config):
    text_config = as_kimi_k2_publishes(config["text_config"])
    return config | {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text_config}


def as_minimax_publishes(config):
    rope_theta = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    return config | {
        "rope_theta": rope_theta,
        "attn_type_list": [1] * config["num_hidden_layers"],
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
    }


CASES = {
    "deepseek-v3": FamilyCase(
        "deepseek_v3",
        DEEPSEEK,
        publish=with_float32_routers,
        publish_config=as_deepseek_publishes,
        features_off=(
            {"rope_interleave": False},
            {"rope_parameters": YARN | {"mscale_all_dim": 0.0}},
            {"n_group": 1, "topk_group": 1},
            {"routed_scaling_factor": 1.0},
            {"norm_topk_prob": False},
        ),
    ),
    "deepseek-v3-odd-full-rank-queries": FamilyCase(
        "deepseek_v3",
        DEEPSEEK | UNALIGNED_LATENT | {"n_shared_experts": 2, "rope_parameters": YARN | {"mscale_all_dim": 0.5}},
        is_variant=True,
    ),
    "deepseek-v3-halves-rotate": FamilyCase(
        "deepseek_v3", LATENT | MIXTURE | {"rope_interleave": False, "norm_topk_prob": False}, is_variant=True
    ),
    "kimi-k2": FamilyCase("deepseek_v3", KIMI, publish_config=as_kimi_k2_publishes, is_variant=True),
    "kimi-k2.5": FamilyCase(
        "kimi_k25",
        KIMI,
        wrapper=KIMI_WRAPPER,
        publish=with_kimi_k25_names,
        publish_config=as_kimi_k25_publishes,
        is_variant=True,
    ),
    "glm-4.5": FamilyCase(
        "glm4_moe", GLM, publish=with_float32_routers, features_off=({"partial_rotary_factor": 1.0},)
    ),
    "glm-4.5-air-odd": FamilyCase("glm4_moe", GLM | UNALIGNED | {"use_qk_norm": False}, is_variant=True),
    "minimax-m2": FamilyCase(
        "minimax_m2",
        MINIMAX,
        publish=with_float32_routers,
        publish_config=as_minimax_publishes,
        features_off=({"rotary_dim": 64},),
    ),
}
