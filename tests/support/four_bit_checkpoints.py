"""Writes 4-bit copies of a checkpoint, in each layout that other tools publish."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from fp8_checkpoints import configure

E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class FourBitVariant(NamedTuple):
    name: str  # as /stats gives it
    quantization_config: dict
    quantize: Callable  # gives a float32 matrix's tensors by suffix, and its dequantised values


def _pack(codes, dtype, order=None):
    """Packs the last axis into integers of `dtype`, from their lowest bits up."""
    per_word = 2 * dtype.itemsize
    words = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    if order:
        words = words[..., order]
    return (words << 4 * torch.arange(per_word)).sum(-1).to(dtype)


def _round_to_e2m1(weight, group_scales):
    scales = group_scales.repeat_interleave(weight.shape[1] // group_scales.shape[1], 1)
    midpoints = (E2M1_MAGNITUDES[1:] + E2M1_MAGNITUDES[:-1]) / 2
    magnitudes = torch.bucketize((weight / scales).abs(), midpoints)
    values = E2M1_MAGNITUDES[magnitudes].copysign(weight) * scales
    return _pack(magnitudes + 8 * weight.signbit(), torch.uint8), values


def _group_peaks(weight, group_size):
    return weight.abs().unflatten(1, (-1, group_size)).amax(2)


def _mxfp4(weight, as_blocks):
    exponents = (_group_peaks(weight, 32) / 6).log2().ceil()
    data, values = _round_to_e2m1(weight, 2**exponents)
    scales = (exponents + 127).to(torch.uint8)
    if as_blocks:
        return {"blocks": data.unflatten(1, (-1, 16)), "scales": scales}, values
    return {"weight_packed": data, "weight_scale": scales}, values


def _nvfp4(weight, as_modelopt):
    matrix_scale = weight.abs().max() / 6 / 448
    scales = (_group_peaks(weight, 16) / 6 / matrix_scale).to(torch.float8_e4m3fn)
    data, values = _round_to_e2m1(weight, scales.float() * matrix_scale)
    if as_modelopt:
        tensors = {"weight": data, "weight_scale_2": matrix_scale, "input_scale": torch.ones(())}
    else:
        global_scale = 1 / matrix_scale[None]
        tensors = {"weight_packed": data, "weight_global_scale": global_scale, "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, values


def _round_to_int4(weight, group_size, symmetric, act_order, dtype):
    """Returns the codes, the scales, the zero points, each input's group and the dequantised values."""
    num_inputs = weight.shape[1]
    groups = torch.arange(num_inputs) // (group_size if group_size > 0 else num_inputs)
    if act_order:  # Matrices that share their input share its order too.
        groups = groups[torch.randperm(num_inputs, generator=torch.Generator().manual_seed(0))]

    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    highs = torch.stack([member.amax(1) for member in members], 1).clamp(min=0)
    lows = torch.stack([member.amin(1) for member in members], 1).clamp(max=0)
    scales = (highs.maximum(-lows) / 7 if symmetric else (highs - lows) / 15).to(dtype)
    zeros = torch.full(scales.shape, 8.0) if symmetric else (-lows / scales).round().clamp(0, 15)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def _pack_quantized(weight, group_size, symmetric, act_order):
    codes, scales, zeros, groups, values = _round_to_int4(weight, group_size, symmetric, act_order, torch.bfloat16)
    tensors = {"weight_packed": _pack(codes, torch.int32), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        tensors["weight_zero_point"] = _pack(zeros.T, torch.int32).T
    if act_order:
        tensors["weight_g_idx"] = groups
    return tensors, values


def _awq(weight, group_size):
    codes, scales, zeros, _, values = _round_to_int4(weight, group_size, False, False, torch.float16)
    qweight = _pack(codes.T, torch.int32, AWQ_ORDER)
    return {"qweight": qweight, "qzeros": _pack(zeros.T, torch.int32, AWQ_ORDER), "scales": scales.T}, values


def _gptq(weight, group_size, sym, desc_act, checkpoint_format):
    codes, scales, zeros, groups, values = _round_to_int4(weight, group_size, sym, desc_act, torch.float16)
    qzeros = _pack(zeros.T, torch.int32) - (0x11111111 if checkpoint_format == "gptq" else 0)
    return {"qweight": _pack(codes, torch.int32).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, values


def _compressed_tensors_config(stored_as, **scheme):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True} | scheme}
    config = {"quant_method": "compressed-tensors", "format": stored_as, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def _pack_quantized_variant(group_size, symmetric=True, act_order=False):
    grouping = {"strategy": "group", "group_size": group_size} if group_size > 0 else {"strategy": "channel"}
    order = "group" if act_order else None
    config = _compressed_tensors_config("pack-quantized", type="int", symmetric=symmetric, actorder=order, **grouping)
    quantize = partial(_pack_quantized, group_size=group_size, symmetric=symmetric, act_order=act_order)
    return FourBitVariant("int4", config, quantize)


def _gptq_variant(**settings):
    return FourBitVariant("int4", {"quant_method": "gptq", "bits": 4} | settings, partial(_gptq, **settings))


VARIANTS = {
    "mxfp4-blocks": FourBitVariant("mxfp4", {"quant_method": "mxfp4"}, partial(_mxfp4, as_blocks=True)),
    "compressed-mxfp4": FourBitVariant(
        "mxfp4",
        _compressed_tensors_config("mxfp4-pack-quantized", type="float", strategy="group", group_size=32),
        partial(_mxfp4, as_blocks=False),
    ),
    "modelopt-nvfp4": FourBitVariant(
        "nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(_nvfp4, as_modelopt=True)
    ),
    "compressed-nvfp4": FourBitVariant(
        "nvfp4",
        _compressed_tensors_config("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
        partial(_nvfp4, as_modelopt=False),
    ),
    "compressed-int4": _pack_quantized_variant(32),
    "compressed-int4-asymmetric": _pack_quantized_variant(128, symmetric=False),
    "compressed-int4-channel": _pack_quantized_variant(-1),
    "compressed-int4-act-order": _pack_quantized_variant(64, act_order=True),
    "awq": FourBitVariant(
        "int4", {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, partial(_awq, group_size=128)
    ),
    "gptq": _gptq_variant(group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"),
    "gptq-act-order": _gptq_variant(group_size=128, sym=False, desc_act=True, checkpoint_format="gptq"),
    "gptq-v2": _gptq_variant(group_size=64, sym=False, desc_act=False, checkpoint_format="gptq_v2"),
}


def write_four_bit_copy(folder, variant_name, skip=(), only="_proj.weight"):
    """Writes a 4-bit copy beside `folder`, and leaves its dequantised values in `folder`.

    It quantises the matrices whose names end with `only`, unless they contain any of `skip`.
    """
    variant = VARIANTS[variant_name]
    copy = shutil.copytree(folder, folder.with_name(variant_name))
    dequantized = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = dict(dequantized)

    for name in list(dequantized):
        if name.endswith(only) and not any(part in name for part in skip):
            tensors, dequantized[name] = variant.quantize(stored.pop(name).float())
            stored |= {name.removesuffix("weight") + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}

    save_file(stored, copy / "model.safetensors")
    save_file(dequantized, folder / "model.safetensors", {"format": "pt"})
    configure(copy, quantization_config=variant.quantization_config)
    return copy
