"""Work folders that belong to one run, and files that are whole or absent whenever the run is killed."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from specfleet_runtime.spec_decode.drafters.heads.checkpoint import FORMAT_VERSION
from specfleet_runtime.spec_decode.training.settings import TrainingError

VERSION_ENTRY = {"specfleet_format": FORMAT_VERSION}
PARTIAL_SUFFIX = ".partial"


@contextmanager
def lock_folder(manifest: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Locks the manifest's folder, which must be empty or hold work that was done under these settings."""
    folder = manifest.parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainingError(f"Another run is writing to {folder}.") from None

        holds_work = any(path != manifest and path.suffix != PARTIAL_SUFFIX for path in folder.iterdir())
        if holds_work:
            _check_manifest(manifest, settings)
        else:
            write_json(manifest, settings)
        yield
    finally:
        os.close(descriptor)


def _check_manifest(manifest: Path, settings: dict[str, Any]) -> None:
    try:
        stored = {**json.loads(manifest.read_bytes())}
    except (FileNotFoundError, ValueError, TypeError):
        raise TrainingError(f"{manifest.parent} holds other files than this command's: name a new folder.") from None

    changes = [
        f"{name.replace('_', '-')} was {stored.get(name)}, and is now {value}"
        for name, value in (VERSION_ENTRY | settings).items()
        if stored.get(name) != value
    ]
    if changes:
        raise TrainingError(
            f"{manifest.parent} was begun with other settings: {'; '.join(changes)}. "
            "Restore them, or name a new folder."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(VERSION_ENTRY | value, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(on_host, metadata={"format": "pt"}))


def write_heads(weights_path: Path, heads: torch.nn.Module, config: dict[str, Any]) -> None:
    """The config is written last, since it is what makes a folder look like a checkpoint."""
    weights_path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in heads.state_dict().items()
    }
    write_tensors(weights_path, tensors)
    write_json(weights_path.with_name("config.json"), config | {"torch_dtype": "bfloat16"})
