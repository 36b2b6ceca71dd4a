"""Writes checkpoints that are stored in FP8, in each of the formats that other tools write."""

import json
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

FP8_MAX = 448
FP8_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True}


class Fp8Variant(NamedTuple):
    quantization_config: dict
    scale_suffix: str
    block_shape: tuple  # None stands for the whole of an axis.


def compressed_tensors_config(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": FP8_SCHEME | scheme}}}


VARIANTS = {
    "fp8-tensor": Fp8Variant({"quant_method": "fp8"}, "weight_scale", (None, None)),
    "fp8-blocks": Fp8Variant({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (128, 128)),
    "compressed-tensor": Fp8Variant(compressed_tensors_config(strategy="tensor"), "weight_scale", (None, None)),
    "compressed-channel": Fp8Variant(compressed_tensors_config(strategy="channel"), "weight_scale", (1, None)),
    "compressed-blocks": Fp8Variant(
        compressed_tensors_config(strategy="block", block_structure=[128, 128]), "weight_scale", (128, 128)
    ),
}


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_fp8_copy(folder, variant_name, skip=(), only=("_proj.weight", "_proj_with_mqa.weight")):
    """Writes an FP8 copy as other tools do, subnormals included, and leaves its dequantised values in `folder`.

    It quantises the matrices whose names end with `only`, unless they contain any of `skip`.
    """
    variant = VARIANTS[variant_name]
    copy = shutil.copytree(folder, folder.with_name("fp8"))
    dequantized = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = dict(dequantized)
    rng = torch.Generator().manual_seed(0)

    for name in list(dequantized):
        if not name.endswith(only) or any(part in name for part in skip):
            continue
        weight = dequantized[name].float()
        grid, scales = _choose_scales(weight, variant.block_shape, rng)
        if variant.block_shape == (None, None):  # The two methods store a single scale in different shapes.
            grid = grid.view(() if variant.quantization_config["quant_method"] == "fp8" else (1,))

        prefix = name.removesuffix("weight")
        stored[name] = (weight / scales).to(torch.float8_e4m3fn)
        stored[prefix + variant.scale_suffix] = grid
        stored[prefix + "input_scale"] = torch.ones(1)
        dequantized[name] = stored[name].float() * scales

    save_file(stored, copy / "model.safetensors")
    save_file(dequantized, folder / "model.safetensors", {"format": "pt"})
    configure(copy, quantization_config=variant.quantization_config)
    return copy


def _choose_scales(weight, block_shape, rng):
    """A scale for each block, and the same scales spread over every element. No two blocks have the same."""
    num_outputs, num_inputs = weight.shape
    height = block_shape[0] or num_outputs
    width = block_shape[1] or num_inputs
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    grid = peaks / FP8_MAX * (1 + 3 * torch.rand(peaks.shape, generator=rng))
    return grid, grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[:num_outputs, :num_inputs]
