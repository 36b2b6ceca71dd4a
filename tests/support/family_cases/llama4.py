"""Llama 4 Scout and Maverick."""

from family_harness import FamilyCase

COMMON = {
    "intermediate_size": 64,
    "intermediate_size_mlp": 160,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 80,
    "floor_scale": 24,
    "attn_scale": 0.4,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 80,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}


def as_first_published(config):
    config["text_config"] |= {"attn_temperature_tuning": 4, "for_llm_compressor": False}
    return config


CASES = {
    "llama4-scout": FamilyCase(
        "llama4",
        COMMON | {"rope_parameters": LLAMA3_ROPE},
        {"vision_config": VISION},
        publish_config=as_first_published,
        features_off=({"attention_chunk_size": 512}, {"use_qk_norm": False}, {"attn_temperature_tuning": False}),
    ),
    "llama4-text-maverick": FamilyCase(
        "llama4_text", COMMON | {"interleave_moe_layer_step": 2, "use_qk_norm": False}, is_variant=True
    ),
}
