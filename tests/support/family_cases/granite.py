"""Granite 3 and 4."""

from family_harness import UNALIGNED, FamilyCase

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.5,
    "attention_multiplier": 0.2,
}
MULTIPLIERS_OFF = tuple({key: 1.0} for key in MULTIPLIERS)
GRANITE4 = MULTIPLIERS | {
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
    "normalization_function": "rmsnorm",
    "tie_word_embeddings": True,
}

CASES = {
    "granite": FamilyCase("granite", MULTIPLIERS, features_off=MULTIPLIERS_OFF),
    "granite4": FamilyCase("granitemoehybrid", GRANITE4, features_off=({"position_embedding_type": "nope"},)),
    "granite4-experts-no-rotation": FamilyCase(
        "granitemoehybrid", GRANITE4 | EXPERTS | {"position_embedding_type": "nope"}, is_variant=True
    ),
    "granite-moe": FamilyCase("granitemoe", EXPERTS | MULTIPLIERS | {"head_dim": 32}, features_off=MULTIPLIERS_OFF),
    "granite-moe-odd": FamilyCase("granitemoe", EXPERTS | MULTIPLIERS | UNALIGNED, is_variant=True),
}
