"""The supported weight formats, and how to tell which one a checkpoint, or one of its matrices, is stored in."""

from typing import Any

from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import Activations
from specfleet_runtime.loading.checkpoint import Checkpoint, CheckpointConfig
from specfleet_runtime.loading.folder import read_optional_json
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.quantization.weight_format import UnsupportedQuantizationError, WeightFormat
from specfleet_runtime.loading.stored_matrix import StoredMatrix
from specfleet_runtime.loading.weight_spec import MatrixSpec

QUANTIZED_FORMATS: tuple[WeightFormat, ...] = (FP8,)
ALL_FORMATS = (*QUANTIZED_FORMATS, BF16)
TENSOR_SUFFIXES = frozenset(suffix for weight_format in ALL_FORMATS for suffix in weight_format.tensor_suffixes)

# A quantisation is declared under one of these keys of config.json. The last is MLX's.
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Or it is declared in a file beside config.json, which implies a method unless it names one.
CONFIG_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def format_for_setting(weights: str) -> WeightFormat:
    """The format that `--weights` asks unquantised matrices to run in."""
    if weights == "checkpoint":
        return BF16
    return {weight_format.name: weight_format for weight_format in QUANTIZED_FORMATS}[weights]


def declared_format(checkpoint: CheckpointConfig) -> WeightFormat:
    """The format that a checkpoint says its layers are in. Any other is refused here, before weights are downloaded."""
    formats = []
    for source, config in _quantization_configs(checkpoint).items():
        try:
            formats.append(_parse_quantization_config(config))
        except UnsupportedQuantizationError as error:
            supported = " or ".join(weight_format.description for weight_format in QUANTIZED_FORMATS)
            cause = f"it is already quantised with {error} (see {source}), and only {supported} is supported"
            raise checkpoint.load_error(cause) from error
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise checkpoint.load_error(f"{source} is invalid") from error
    return next((weight_format for weight_format in formats if weight_format is not None), BF16)


def choose_activations(
    setting: Activations | None, stored: WeightFormat, requested: WeightFormat, device_multiplies_fp8: bool
) -> Activations:
    """The precision of the inputs of the layers' products. Without a setting, FP8 is used only where it is faster."""
    if setting is None:
        return stored.declared_activations if device_multiplies_fp8 else "bf16"

    if setting == "fp8" and not (stored.takes_fp8_activations or requested.takes_fp8_activations):
        raise StartError(
            "FP8 activations need FP8 weights, and this checkpoint's are not quantised: "
            "set model.weights (--weights) to fp8, or model.activations (--activations) to bf16."
        )
    return setting


def matrix_format(stored: StoredMatrix, declared: WeightFormat) -> WeightFormat:
    """The format that one matrix is really stored in. A missing one counts as BF16, and fails when it is read."""
    candidates = (candidate for candidate in (declared, *ALL_FORMATS) if candidate.stores(stored))
    found = next(candidates, BF16)

    # Nothing says whether a matrix has been multiplied already by scales that belong to another format.
    for other in QUANTIZED_FORMATS:
        for suffix in other.tensor_suffixes:
            if suffix not in found.tensor_suffixes and stored.has(suffix):
                cause = f"it has {stored.name}.{suffix}, but {stored.name}.weight is not in {other.name.upper()}"
                raise stored.checkpoint.load_error(cause)
    return found


def read_rows(checkpoint: Checkpoint, name: str, shape: tuple[int, int], rows: Tensor) -> Tensor:
    """Some rows of a matrix, dequantised from whichever format it is stored in."""
    stored = StoredMatrix(checkpoint, "", MatrixSpec(name, *shape))
    return matrix_format(stored, declared_format(checkpoint)).read_rows(stored, rows)


def _quantization_configs(checkpoint: CheckpointConfig) -> dict[str, Any]:
    """Every declaration of a quantisation, by where it stands."""
    configs = {f"{key} in config.json": checkpoint.config[key] for key in CONFIG_KEYS if checkpoint.config.get(key)}
    for file, method in CONFIG_FILES.items():
        config = read_optional_json(checkpoint.name, checkpoint.folder / f"{checkpoint.file_prefix}{file}")
        if config:
            configs[file] = {"quant_method": method} | config
    return configs


def _parse_quantization_config(config: dict[str, Any]) -> WeightFormat | None:
    """Asks each format in turn. If none takes the declaration, the first one's error says what it declares."""
    errors = []
    for weight_format in QUANTIZED_FORMATS:
        try:
            return weight_format.from_quantization_config(config)
        except UnsupportedQuantizationError as error:
            errors.append(error)
    raise errors[0]
