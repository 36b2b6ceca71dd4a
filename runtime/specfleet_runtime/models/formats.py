"""The two FP8 checkpoint formats: `fp8` and `compressed-tensors`.

Both store e4m3 weights beside scales to multiply them by, and leave some matrices in 16 bits. Their scales for
activations and for the KV cache are not needed, since activations stay in BF16 and each token has its own.
"""

from typing import Any

from torch import Tensor

from specfleet_runtime.models.checkpoint import Checkpoint

SCALES = ("weight_scale", "weight_scale_inv")  # the second multiplies too, despite its name


class Format:
    """Refuses any other quantisation from config.json alone."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, config = checkpoint, checkpoint.config.get("quantization_config")
        self.fp8 = bool(config)
        try:
            self.tiles = _tiles(config) if config else []
        except ValueError as error:
            raise checkpoint.fault(f"it is already quantised with {error}, and only FP8 e4m3 is supported") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise checkpoint.fault("the quantization_config in config.json is invalid") from error

    def scales(self, name: str, shape: tuple[int, int], expert: int | None) -> tuple[Tensor, int, int]:
        """An FP8 matrix's grid of scales, and the outputs and inputs that share each."""
        key = next((f"{name}.{x}" for x in SCALES if f"{name}.{x}" in self._checkpoint), f"{name}.{SCALES[0]}")
        grid = self._checkpoint.read(key).float()
        grid = grid if expert is None or grid.numel() == 1 else grid[expert]
        grid = grid if grid.dim() == 2 else grid.reshape(-1, 1)
        for height, width in (*self.tiles, shape, (1, shape[1])):
            if grid.shape == (-(-shape[0] // height), -(-shape[1] // width)):
                return grid, height, width
        raise self._checkpoint.fault(f"{key} has the shape {list(grid.shape)}, which fits no tiling of {list(shape)}")


def _tiles(config: dict[str, Any]) -> list[tuple[int, int]]:
    """The shapes that share a scale, beside whole matrices and whole rows."""
    method = config.get("quant_method")
    if method == "fp8" and config.get("fmt", "e4m3") == "e4m3":
        tiles = [config.get("weight_block_size")]
    elif method == "compressed-tensors":
        if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError("compressed-tensors' transforms or sparsity")
        schemes = [group["weights"] for group in (config.get("config_groups") or {}).values() if group.get("weights")]
        for scheme in schemes:
            if (scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) != ("float", 8, True):
                raise ValueError(f"{scheme.get('num_bits')}-bit weights of type {scheme.get('type')!r}")
        tiles = [x.get("block_structure") or (x.get("group_size") and (1, x["group_size"])) for x in schemes]
    else:
        raise ValueError(repr(config.get("fmt", method) if method == "fp8" else method))
    pairs: list[Any] = [tile.split("x") if isinstance(tile, str) else tile for tile in tiles if tile]
    return [(int(height), int(width)) for height, width in pairs if int(height) > 0 and int(width) > 0]
