"""Phi-3 and Phi-4."""

from family_harness import FamilyCase

# Its heads are 96 wide, as Phi-3-mini's are.
PHI3 = {"hidden_size": 192, "head_dim": ..., "num_key_value_heads": 2, "initializer_range": 0.05, "pad_token_id": None}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 24,
    "long_factor": [1 + pair / 4 for pair in range(24)],
    "partial_rotary_factor": 0.75,
}
PHI4_MINI = {
    "hidden_size": 128,
    "head_dim": ...,
    "initializer_range": 0.06,
    "pad_token_id": None,
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 128,
    "sliding_window": 1024,
    "tie_word_embeddings": True,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
}


def name_its_own_code(config):
    return config | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}


CASES = {
    "phi3": FamilyCase(
        "phi3", PHI3 | {"sliding_window": 47}, features_off=({"sliding_window": None},), is_variant=True
    ),
    "phi4-mini": FamilyCase(
        "phi3",
        PHI4_MINI,
        publish_config=name_its_own_code,
        features_off=({"rope_parameters": LONGROPE | {"long_factor": LONGROPE["short_factor"]}},),
    ),
}
