"""Reads the config that each quantisation tool writes, into rules that give every matrix its format."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.declaration import IN_ANY_LAYER, Rule, UnsupportedQuantizationError
from specfleet_runtime.loading.quantization.four_bit import MIN_INT4_GROUP_SIZE, WHOLE_ROW
from specfleet_runtime.loading.quantization.fp4 import MXFP4, NVFP4
from specfleet_runtime.loading.quantization.fp8 import BlockShape, FP8Format
from specfleet_runtime.loading.quantization.int4 import AWQFormat, GPTQFormat, PackQuantizedFormat
from specfleet_runtime.loading.quantization.weight_format import WeightFormat

Config = dict[str, Any]

FP8_ACTIVATION_SCHEMES = ("static", "dynamic")
MXFP8_BLOCK_SIZE = [1, 32]
MODELOPT_FORMATS: dict[str, WeightFormat] = {
    "FP8": FP8Format(declared_activations="fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8Format(declared_activations="fp8"),
    "FP8_PB_WO": FP8Format((BlockShape(128, 128),)),
    "W8A16_FP8": FP8Format(),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
UNPACKED_FORMATS = ("dense", "float-quantized", "naive-quantized")  # of compressed-tensors
MAX_GROUP_SIZE = 2**16


def parse(config: Config) -> list[Rule]:
    method = "modelopt" if "quant_algo" in config and "quant_method" not in config else config.get("quant_method")
    if method not in PARSERS:
        raise UnsupportedQuantizationError(repr(method) if method else "a method that it does not name")
    return PARSERS[method](config)


def _all_layers_but(excluded: list[str] | None, weight_format: WeightFormat) -> list[Rule]:
    return [Rule.for_modules(excluded, BF16), Rule.for_regexes([IN_ANY_LAYER], weight_format)]


def _parse_fp8(config: Config) -> list[Rule]:
    for key in ("fmt", "store_dtype"):
        if config.get(key) not in (None, "e4m3", "float8_e4m3fn", "fp8"):
            raise UnsupportedQuantizationError(repr(config[key]))

    block_size = config.get("weight_block_size")
    if config.get("use_mxfp8") or (config.get("scale_fmt") == "ue8m0" and block_size == MXFP8_BLOCK_SIZE):
        raise UnsupportedQuantizationError("MXFP8")

    has_fp8_inputs = config.get("activation_scheme") in FP8_ACTIVATION_SCHEMES
    weight_format = FP8Format(_block_shapes(block_size), "fp8" if has_fp8_inputs else "bf16")
    return _all_layers_but(config.get("modules_to_not_convert") or config.get("ignored_layers"), weight_format)


def _block_shapes(size: Any) -> tuple[BlockShape, ...]:
    """The size is a pair, a string such as "128x128", or None."""
    if not size:
        return ()
    height, width = map(int, size.split("x") if isinstance(size, str) else size)
    return (BlockShape(height, width),) if height > 0 and width > 0 else ()


def _parse_mxfp4(config: Config) -> list[Rule]:
    """This is gpt-oss's method, which quantises only experts."""
    return [Rule.for_modules(config.get("modules_to_not_convert"), BF16), Rule.for_modules(["experts"], MXFP4)]


def _parse_modelopt(config: Config) -> list[Rule]:
    config = config.get("quantization", config)
    if config["quant_algo"] is None:  # Only the KV cache is quantised.
        return []
    excluded = config.get("exclude_modules") or config.get("ignore")
    if str(config["quant_algo"]).upper() != "MIXED_PRECISION":
        return _all_layers_but(excluded, _modelopt_format(config))

    names_by_format = defaultdict(list)
    for name, layer_config in config["quantized_layers"].items():
        names_by_format[_modelopt_format(layer_config)].append(name)
    rules = [Rule.for_modules(names, weight_format) for weight_format, names in names_by_format.items()]
    return [Rule.for_modules(excluded, BF16), *rules]


def _modelopt_format(config: Config) -> WeightFormat:
    algorithm = config["quant_algo"]
    weight_format = MODELOPT_FORMATS.get(str(algorithm).upper())
    if weight_format is None:
        raise UnsupportedQuantizationError(f"ModelOpt's {algorithm!r}")
    if weight_format is NVFP4 and config.get("group_size") not in (None, NVFP4.group_size):
        raise UnsupportedQuantizationError(f"NVFP4 in groups of {config['group_size']!r}")
    return weight_format


def _parse_compressed_tensors(config: Config) -> list[Rule]:
    sparsity = config.get("sparsity_config") or {}
    if config.get("transform_config") or sparsity.get("format", "dense") != "dense":
        raise UnsupportedQuantizationError("compressed-tensors' transforms or sparsity")

    # A group that names a matrix goes before one that names its class.
    by_name = [Rule.for_regexes(map(_target_regex, config.get("ignore") or ()), BF16)]
    by_class = []
    for group in (config.get("config_groups") or {}).values():
        if not group.get("weights"):  # Only activations or the KV cache are quantised.
            continue
        weight_format = _compressed_tensors_format(group, stored_as=group.get("format") or config.get("format"))
        targets = group.get("targets") or ["Linear"]
        if "Embedding" in targets:
            raise UnsupportedQuantizationError("a quantised embedding table")
        by_name.append(Rule.for_regexes(map(_target_regex, targets), weight_format))
        if "Linear" in targets:
            by_class.append(Rule.for_regexes([".*" if "ignore" in config else IN_ANY_LAYER], weight_format))
    return by_name + by_class


def _target_regex(target: str) -> str:
    return target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"


def _compressed_tensors_format(group: Config, stored_as: str | None) -> WeightFormat:
    scheme = group["weights"]
    kind = (scheme.get("type"), scheme.get("num_bits"))
    is_symmetric = scheme.get("symmetric", True)
    group_size = scheme.get("group_size")

    weight_format: WeightFormat
    names: tuple[str, ...]  # that compressed-tensors has for this way of storing the weights
    if kind == ("float", 8) and is_symmetric:
        weight_format, names = _compressed_tensors_fp8(group), UNPACKED_FORMATS
    elif kind == ("float", 4) and is_symmetric and group_size == NVFP4.group_size:
        weight_format, names = NVFP4, ("nvfp4-pack-quantized",)
    elif kind == ("float", 4) and is_symmetric and group_size == MXFP4.group_size:
        weight_format, names = MXFP4, ("mxfp4-pack-quantized",)
    elif kind == ("int", 4) and scheme.get("strategy") in (None, "group", "channel"):
        has_act_order = scheme.get("actorder") in (True, "group", "dynamic")
        weight_format = PackQuantizedFormat(_int4_group_size(group_size), not is_symmetric, has_act_order)
        names = ("pack-quantized",)
    else:
        raise UnsupportedQuantizationError(_describe_scheme(scheme))

    if stored_as not in (None, "mixed-precision", *names):
        raise UnsupportedQuantizationError(f"{_describe_scheme(scheme)} in the format {stored_as!r}")
    return weight_format


def _describe_scheme(scheme: Config) -> str:
    strategy = f", scaled by {scheme['strategy']}" if scheme.get("strategy") else ""
    return f"{scheme.get('num_bits')}-bit weights of type {scheme.get('type')!r}{strategy}"


def _compressed_tensors_fp8(group: Config) -> FP8Format:
    scheme = group["weights"]
    scale_dtype = str(scheme.get("scale_dtype"))
    if "uint8" in scale_dtype or "e8m0" in scale_dtype:
        raise UnsupportedQuantizationError("MXFP8")

    group_block = (1, scheme["group_size"]) if scheme.get("group_size") else None
    inputs = group.get("input_activations") or {}
    has_fp8_inputs = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    return FP8Format(_block_shapes(scheme.get("block_structure") or group_block), "fp8" if has_fp8_inputs else "bf16")


def _parse_awq(config: Config) -> list[Rule]:
    """quant_config.json has the older names of the keys."""
    _check_four_bits("AWQ", config.get("bits", config.get("w_bit", 4)))
    layout = config.get("version") or config.get("format") or "gemm"
    if layout.lower() != "gemm" or config.get("backend") == "llm-awq":
        raise UnsupportedQuantizationError(f"AWQ in the layout {layout!r} of {config.get('backend', 'autoawq')!r}")
    if config.get("zero_point") is False:
        raise UnsupportedQuantizationError("AWQ without zero points")

    group_size = _int4_group_size(config.get("group_size", config.get("q_group_size", 128)))
    return _all_layers_but(config.get("modules_to_not_convert"), AWQFormat(group_size))


def _parse_gptq(config: Config) -> list[Rule]:
    """`dynamic` is GPTQModel's: `-:REGEX` leaves matrices alone, and `+:REGEX` gives them settings of their own."""
    if config.get("adapter"):
        raise UnsupportedQuantizationError("GPTQ and a correcting adapter")

    rules = []
    for regex, overrides in (config.get("dynamic") or {}).items():
        weight_format = BF16 if regex.startswith("-:") else _gptq_format(config | overrides)
        rules.append(Rule.for_regexes([re.sub("^[-+]:", "", regex)], weight_format))
    rules.append(Rule.for_modules(config.get("modules_to_not_convert"), BF16))

    weight_format = _gptq_format(config)
    if config.get("lm_head"):
        rules.append(Rule.for_modules(["lm_head"], weight_format))
    if blocks := config.get("modules_in_block_to_quantize"):
        return [*rules, Rule.for_modules([name for block in blocks for name in block], weight_format)]
    return [*rules, Rule.for_regexes([IN_ANY_LAYER], weight_format)]


def _gptq_format(config: Config) -> GPTQFormat:
    _check_four_bits("GPTQ", config.get("bits"))
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if layout not in (None, "gptq", "gptq_v2"):
        raise UnsupportedQuantizationError(f"GPTQ in the layout {layout!r}")
    if config.get("pack_dtype") not in (None, "int32"):
        raise UnsupportedQuantizationError(f"GPTQ packed into {config['pack_dtype']!r}")

    group_size = _int4_group_size(config.get("group_size"))
    # With one group, or with static groups, the order in which the inputs were quantised leaves no trace.
    has_act_order = bool(config.get("desc_act")) and group_size != WHOLE_ROW and not config.get("static_groups")
    return GPTQFormat(
        group_size,
        has_zero_points=not config.get("sym", True),
        has_act_order=has_act_order,
        stores_zero_points_less_one=layout != "gptq_v2",
    )


def _check_four_bits(method: str, num_bits: Any) -> None:
    if num_bits != 4:
        raise UnsupportedQuantizationError(f"{method} in {num_bits!r} bits")


def _int4_group_size(size: Any) -> int:
    if size in (None, WHOLE_ROW):
        return WHOLE_ROW
    if type(size) is not int or not 0 < size <= MAX_GROUP_SIZE or size % MIN_INT4_GROUP_SIZE:
        raise UnsupportedQuantizationError(f"INT4 in groups of {size!r:.20}, not a multiple of {MIN_INT4_GROUP_SIZE}")
    return size


PARSERS: dict[str, Callable[[Config], list[Rule]]] = {
    "fp8": _parse_fp8,
    "mxfp4": _parse_mxfp4,
    "modelopt": _parse_modelopt,
    "compressed-tensors": _parse_compressed_tensors,
    "awq": _parse_awq,
    "gptq": _parse_gptq,
}
