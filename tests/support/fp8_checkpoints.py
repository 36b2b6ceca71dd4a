"""Checkpoints that are stored in FP8, in each format that other tools write."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": FP8 | weights}}}


FORMATS = {  # the configuration, the name of the scales, and the tile; None stands for the whole of an axis
    "fp8-tensor": ({"quant_method": "fp8"}, "weight_scale", (None, None)),
    "fp8-tiles": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (128, 128)),
    "compressed-tensor": (compressed(strategy="tensor"), "weight_scale", (None, None)),
    "compressed-channel": (compressed(strategy="channel"), "weight_scale", (1, None)),
    "compressed-tiles": (compressed(strategy="block", block_structure=[128, 128]), "weight_scale", (128, 128)),
}


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def quantise(folder, form, spare=()):
    """Writes an FP8 copy as other tools do, subnormals included, and leaves its exact values in `folder`."""
    (config, suffix, tile), copy = FORMATS[form], shutil.copytree(folder, folder.with_name("fp8"))
    exact, stored, rng = load_file(folder / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name in [name for name in exact if name.endswith("_proj.weight") and not any(x in name for x in spare)]:
        weight = exact[name].float()
        height, width = (size or whole for size, whole in zip(tile, weight.shape, strict=True))
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
        grid = peaks / 448 * (1 + 3 * torch.rand(peaks.shape, generator=rng))  # so that no two are alike
        scales = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
        stored[name] = (weight / scales).to(torch.float8_e4m3fn)
        stored[name.removesuffix("weight") + suffix] = grid if tile[0] else grid.view(() if "fp8" in form else (1,))
        stored[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
        exact[name] = stored[name].float() * scales
    save_file(exact | stored, copy / "model.safetensors")
    save_file({name: x.clone() for name, x in exact.items()}, folder / "exact", {"format": "pt"})
    (folder / "exact").replace(folder / "model.safetensors")
    configure(copy, quantization_config=config)
    return copy
