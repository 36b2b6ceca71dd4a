"""Qwen3-Next and Qwen3.5."""

import torch

from family_harness import UNALIGNED, FamilyCase

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
}
ROTARY = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
MROPE = {"rope_parameters": ROTARY | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
# With one key head, two tensor ranks each have a copy of it.
ODD_HEADS = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
}
WIDE_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
WRAPPER = {"vision_config": VISION | {"num_position_embeddings": 4, "patch_size": 2}}


def lengthen_memory(model):
    """transformers starts a state so that it forgets within a token or two, which would hide most mistakes in it."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, -1, len(tensor)))
        elif name.endswith("conv1d.weight"):
            tensor.normal_(std=0.5)


def stack_experts(tensors):
    """Qwen3.5 publishes a layer's experts as two tensors, [experts, outputs, inputs]."""
    published = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for prefix in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        experts = range(len(tensors[f"{prefix}.gate.weight"]))
        gate, up, down = (
            torch.stack([tensors[f"{prefix}.experts.{expert}.{matrix}_proj.weight"] for expert in experts])
            for matrix in ("gate", "up", "down")
        )
        published[f"{prefix}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        published[f"{prefix}.experts.down_proj"] = down
    return published


CASES = {
    "qwen3.5": FamilyCase("qwen3_5", HYBRID | MROPE, WRAPPER, lengthen_memory),
    # The epsilon is large enough to matter in the gated norm, where it stands in for the scaling of the queries.
    "qwen3.5-text-odd": FamilyCase(
        "qwen3_5_text",
        HYBRID | UNALIGNED | ODD_HEADS | {"head_dim": 24, "rms_norm_eps": 1e-3, "tie_word_embeddings": True},
        edit=lengthen_memory,
        features_off=({"rms_norm_eps": 1e-4},),
        is_variant=True,
    ),
    "qwen3.5-moe": FamilyCase("qwen3_5_moe", HYBRID | MROPE | EXPERTS, WRAPPER, lengthen_memory, stack_experts),
    # Every expert is chosen, since a state would carry one token's near tie between two on to the next tokens.
    "qwen3.5-moe-text-wide-heads": FamilyCase(
        "qwen3_5_moe_text", HYBRID | EXPERTS | WIDE_HEADS | {"num_experts": 3}, edit=lengthen_memory, is_variant=True
    ),
    "qwen3-next": FamilyCase("qwen3_next", HYBRID | EXPERTS | {"mlp_only_layers": [0]}, edit=lengthen_memory),
}
