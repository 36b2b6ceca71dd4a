"""gpt-oss. As in the published models, an expert's down projection is square, so its shape does not show its layout."""

from family_harness import FamilyCase

YARN = {
    "rope_type": "yarn",
    "rope_theta": 150000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}
CONFIG = {
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "experts_per_token": 3,
    "sliding_window": 20,
    "swiglu_limit": 0.75,
    "rope_parameters": YARN,
}


def raise_sinks(model):
    """So that they draw a good share of the attention."""
    for layer in model.model.layers:
        layer.self_attn.sinks.mul_(3).add_(3)


CASES = {
    "gpt-oss": FamilyCase(
        "gpt_oss", CONFIG, edit=raise_sinks, features_off=({"sliding_window": 512}, {"swiglu_limit": 7.0})
    ),
}
