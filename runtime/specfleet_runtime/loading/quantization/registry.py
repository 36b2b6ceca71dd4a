"""The supported weight formats, and how to tell which one a checkpoint, or one of its matrices, is stored in."""

import re
from typing import Any

from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import Activations, EngineSettings
from specfleet_runtime.loading.checkpoint import Checkpoint, CheckpointConfig
from specfleet_runtime.loading.folder import read_optional_json
from specfleet_runtime.loading.quantization import methods
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.declaration import DeclaredFormats, UnsupportedQuantizationError
from specfleet_runtime.loading.quantization.fp4 import MXFP4Format, NVFP4Format
from specfleet_runtime.loading.quantization.fp8 import FP8, FP8Format
from specfleet_runtime.loading.quantization.int4 import AWQFormat, GPTQFormat, PackQuantizedFormat
from specfleet_runtime.loading.quantization.int8 import INT8
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import MatrixSpec

QUANTIZED_FORMATS = (FP8Format, MXFP4Format, NVFP4Format, PackQuantizedFormat, AWQFormat, GPTQFormat)
TENSOR_SUFFIXES = frozenset(suffix for weight_format in QUANTIZED_FORMATS for suffix in weight_format.tensor_suffixes)
FORMAT_BY_SETTING: dict[str, WeightFormat] = {"checkpoint": BF16, "fp8": FP8, "int8": INT8}
SUPPORTED = "FP8 e4m3, MXFP4, NVFP4 and the INT4 of compressed-tensors, AWQ and GPTQ"

# A quantisation is declared under one of these keys of config.json. The last is MLX's.
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Or it is declared in a file beside config.json, which implies a method unless it names one.
CONFIG_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def format_for_setting(weights: str) -> WeightFormat:
    """The format that `--weights` asks unquantised matrices to run in."""
    return FORMAT_BY_SETTING[weights]


def declared_formats(checkpoint: CheckpointConfig) -> DeclaredFormats:
    """The formats that a checkpoint says it is in. Any other is refused here, before weights are downloaded."""
    declarations = []
    for source, config in _quantization_configs(checkpoint).items():
        try:
            declarations.append(DeclaredFormats(tuple(methods.parse(config))))
        except UnsupportedQuantizationError as error:
            cause = f"it is already quantised with {error} (see {source}), and only {SUPPORTED} are supported"
            raise checkpoint.load_error(cause) from error
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError, re.error) as error:
            raise checkpoint.load_error(f"{source} is invalid") from error
    return next((declared for declared in declarations if declared.quantized_formats), DeclaredFormats())


def check_int8_suits(settings: EngineSettings, checkpoint: CheckpointConfig, device_type: str) -> None:
    if settings.kv_cache == "int8" and settings.weights != INT8.name and device_type != "cpu":
        raise StartError(
            "An INT8 KV cache runs only on CPU: set model.kvCache.dtype (--kv-cache) to fp8, "
            "or gpus to 0 (--device cpu)."
        )
    if settings.weights != INT8.name:
        return
    if device_type != "cpu":
        raise StartError(
            "INT8 weights run only on CPU: set model.weights (--weights) to fp8, or gpus to 0 (--device cpu)."
        )
    if settings.activations is not None:
        raise StartError("INT8 weights come with INT8 activations: leave model.activations (--activations) out.")
    if stored_formats := declared_formats(checkpoint).quantized_formats:
        raise checkpoint.load_error(
            f"it is already quantised to {stored_formats[0].name.upper()}, and INT8 needs weights of 16 or 32 bits: "
            "set model.weights (--weights) to checkpoint, or serve the unquantised model"
        )


def choose_activations(
    setting: Activations | None, stored: DeclaredFormats, requested: WeightFormat, device_multiplies_fp8: bool
) -> Activations:
    """The precision of the inputs of the layers' products. Without a setting, FP8 is used only where it is faster."""
    if setting is None:
        return stored.activations if device_multiplies_fp8 else "bf16"
    if setting == "bf16" or stored.takes_fp8_activations or requested.takes_fp8_activations:
        return setting

    if stored.quantized_formats:
        raise StartError(
            "FP8 activations need FP8 weights, and this checkpoint's have 4 bits: "
            "set model.activations (--activations) to bf16."
        )
    raise StartError(
        "FP8 activations need FP8 weights, and this checkpoint's are not quantised: "
        "set model.weights (--weights) to fp8, or model.activations (--activations) to bf16."
    )


def matrix_format(stored: StoredMatrix, declared: DeclaredFormats) -> WeightFormat:
    """The format that one matrix is really stored in. A missing one fails when it is read in its declared format."""
    expected = declared.format_of(stored.prefix, stored.spec)
    candidates = (expected, *declared.quantized_formats, FP8, BF16)
    found = next((candidate for candidate in candidates if candidate.stores(stored)), expected)

    # Nothing says whether a matrix has been multiplied already by scales that belong to another format. Zero points
    # are let through, because compressed-tensors has stored zeros for symmetric schemes.
    for suffix in sorted(TENSOR_SUFFIXES - {*found.tensor_suffixes, "weight_zero_point"}):
        if stored.has(suffix):
            raise stored.error(
                suffix, f"has no use, since the config and tensors make that matrix {found.name.upper()}"
            )
    return found


def read_rows(checkpoint: Checkpoint, name: str, shape: tuple[int, int], rows: Tensor) -> Tensor:
    """Some rows of a matrix, dequantised from whichever format it is stored in."""
    stored = StoredMatrix(checkpoint, "", MatrixSpec(name, *shape))
    return matrix_format(stored, declared_formats(checkpoint)).read_rows(stored, rows)


def _quantization_configs(checkpoint: CheckpointConfig) -> dict[str, Any]:
    """Every declaration of a quantisation, by where it stands."""
    configs = {f"{key} in config.json": checkpoint.config[key] for key in CONFIG_KEYS if checkpoint.config.get(key)}
    for file, method in CONFIG_FILES.items():
        config = read_optional_json(checkpoint.name, checkpoint.folder / f"{checkpoint.file_prefix}{file}")
        if config:
            configs[file] = {"quant_method": method} | config
    return configs
