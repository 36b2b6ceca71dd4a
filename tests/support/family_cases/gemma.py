"""Gemma 3 and Gemma 4."""

import tiny_model
from family_harness import UNALIGNED, FamilyCase

COMMON = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 40,
    "pad_token_id": 257,
}
NO_WINDOW = {"sliding_window": 512}
NO_CAP = {"final_logit_softcapping": None}
SOFT_CAP = {"final_logit_softcapping": 2.0}

GEMMA3 = COMMON | {"query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3_WRAPPER = {"vision_config": SIGLIP | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4}

GEMMA4 = (
    COMMON
    | SOFT_CAP
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
)
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40}
# As in E2B. Two windowed layers come before the shared ones, so that reading the wrong one's cache shows.
E2B = {
    "num_hidden_layers": 5,
    "layer_types": [*COMMON["layer_types"], "sliding_attention", "full_attention"],
    "num_key_value_heads": 1,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": tiny_model.CONFIG["vocab_size"],
}
GEMMA4_VISION = SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}


def as_gemma3_is_published(config):
    """Its configs are older than `rope_parameters` and `layer_types`, and leave out whatever is a default."""
    text = config["text_config"]
    rotary = text.pop("rope_parameters")
    for key in ("layer_types", "tie_word_embeddings", "hidden_activation", "rms_norm_eps"):
        del text[key]
    del config["tie_word_embeddings"]
    text["sliding_window_pattern"] = 3
    text["rope_local_base_freq"] = rotary["sliding_attention"]["rope_theta"]
    text["rope_theta"] = rotary["full_attention"].pop("rope_theta")
    text["rope_scaling"] = rotary["full_attention"]
    return config


def as_gemma4_is_published(config):
    """Its configs are older than `per_layer_config`."""
    text = config["text_config"]
    full_layer = next(iter(text.pop("per_layer_config").values()))
    text["global_head_dim"] = full_layer["head_dim"]
    text["num_global_key_value_heads"] = full_layer.get("num_key_value_heads")
    return config


def with_unread_keys(tensors):
    """The layers that share keys and values were first published with projections of their own."""
    unread = {name.replace(".1.", ".3."): tensor for name, tensor in tensors.items() if ".1.self_attn.k_" in name}
    assert unread
    return tensors | unread


def shrink_keys(model):
    """Gemma 4 does not scale its scores. The weights of its keys' norms are small instead."""
    for name, weight in model.named_parameters():
        if name.endswith("k_norm.weight"):
            weight.mul_(len(weight) ** -0.5)


CASES = {
    "gemma3": FamilyCase(
        "gemma3",
        GEMMA3,
        GEMMA3_WRAPPER,
        publish_config=as_gemma3_is_published,
        features_off=(NO_WINDOW, {"rope_scaling": None}, {"query_pre_attn_scalar": 64}),
    ),
    "gemma3-text-odd": FamilyCase(
        "gemma3_text", COMMON | UNALIGNED | SOFT_CAP, features_off=(NO_CAP,), is_variant=True
    ),
    "gemma4-moe": FamilyCase(
        "gemma4",
        GEMMA4 | EXPERTS,
        {"vision_config": GEMMA4_VISION},
        edit=shrink_keys,
        publish_config=as_gemma4_is_published,
        features_off=(NO_WINDOW, NO_CAP),
    ),
    "gemma4-e2b": FamilyCase(
        "gemma4",
        GEMMA4 | E2B,
        {"vision_config": GEMMA4_VISION},
        edit=shrink_keys,
        publish=with_unread_keys,
        publish_config=as_gemma4_is_published,
        features_off=(NO_WINDOW,),
    ),
    "gemma4-text": FamilyCase(
        "gemma4_text", GEMMA4 | {"head_dim": 256, "global_head_dim": 512}, edit=shrink_keys, is_variant=True
    ),
}
