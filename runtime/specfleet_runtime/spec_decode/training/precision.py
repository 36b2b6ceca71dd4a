"""The precision in which heads are trained."""

import torch


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def has_bf16(device: torch.device) -> bool:
    """A processor without BF16 instructions is many times faster in FP32."""
    if device.type == "cuda":
        return True
    return any(is_supported for name, is_supported in torch.cpu.get_capabilities().items() if "bf16" in name)
