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

CASES = {
    "granite-moe": FamilyCase("granitemoe", EXPERTS | MULTIPLIERS | {"head_dim": 32}, features_off=MULTIPLIERS_OFF),
    "granite-moe-odd": FamilyCase("granitemoe", EXPERTS | MULTIPLIERS | UNALIGNED, is_variant=True),
}
