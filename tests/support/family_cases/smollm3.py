"""SmolLM3."""

from family_harness import FamilyCase

CONFIG = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "pad_token_id": None}

CASES = {
    "smollm3": FamilyCase("smollm3", CONFIG, features_off=({"no_rope_layers": [1, 1, 1]},)),
    "smollm3-window": FamilyCase(
        "smollm3", CONFIG | {"use_sliding_window": True, "sliding_window": 30}, is_variant=True
    ),
}
