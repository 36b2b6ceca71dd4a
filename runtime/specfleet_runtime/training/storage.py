"""Writes files so that a kill at any moment leaves each of them whole or absent."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FORMAT = {"specfleet_format": 1}  # raised when a stored field or tensor changes its meaning
PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(path.name + PARTIAL)
    yield partial
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(FORMAT | value, indent=2) + "\n")


def write_heads(weights: Path, heads: torch.nn.Module, config: dict[str, Any]) -> None:
    """The config comes last, since it is what makes a folder look like a checkpoint."""
    weights.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in heads.state_dict().items()}
    with replacing(weights) as partial:
        save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, partial, {"format": "pt"})
        partial.chmod(weights.parent.stat().st_mode & 0o666)  # safetensors would hide it from a pod's user
    write_json(weights.with_name("config.json"), config | {"torch_dtype": "bfloat16"})


def randomise(heads: torch.nn.Module, seed: int) -> None:
    """Leaves no weight at 0 or 1, where leaving it out of the arithmetic would not show."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in heads.named_parameters():
        mean, deviation = (0, weight.shape[1] ** -0.5) if weight.ndim == 2 else (name.endswith("weight"), 0.2)
        weight.data.normal_(mean, deviation, generator=generator)
