"""Checks that a pod is large enough for its model, before any weights are downloaded.

The operator says which of the pod's requests it chose. If the model needs more, the runtime exits with the figures, and
the operator replaces the pod. These are estimates for the scheduler, and never become limits.
"""

import json
import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specfleet_api.pod import DISK_REQUEST_VARIABLE, MEMORY_REQUEST_VARIABLE, Exit, PodSize, StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.folder import text_config

GIB = 1 << 30
SERVER_BYTES = GIB // 4
CPU_RANK_BYTES = GIB // 2  # Python, torch and the kernels.
GPU_RANK_BYTES = 3 * GIB  # Also CUDA's libraries, and the tensors that are on their way to the GPU.
MAX_DEFAULT_CACHE_BYTES = 4 * GIB  # For the KV cache on a CPU, and for the swap pool beside a GPU.
SCRATCH_DISK_BYTES = GIB // 2  # Compiled kernels, tokenizers and logs.
STORED_BYTES_BY_DTYPE = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class CheckpointSize:
    """One pod's share of a checkpoint, in bytes."""

    download: int  # It is 0 for a folder.
    loaded: int


def check_pod_size(settings: EngineSettings, snapshot: hub.ModelSnapshot) -> None:
    """Does nothing unless the operator made the pod."""
    if MEMORY_REQUEST_VARIABLE not in os.environ:
        return
    file_sizes = hub.weight_file_sizes(settings.model, snapshot)
    model = _checkpoint_size(snapshot, file_sizes, settings.weights, settings.pipeline_parallel)
    needed = estimate_pod_size(settings, [model, *_drafter_sizes(settings)])

    for variable, needed_gib in (
        (MEMORY_REQUEST_VARIABLE, needed.memory_gib),
        (DISK_REQUEST_VARIABLE, needed.disk_gib),
    ):
        requested_gib = os.environ.get(variable, "")
        if requested_gib.isdecimal() and int(requested_gib) < needed_gib:
            raise StartError(needed.message, Exit.NEEDS_LARGER_POD)

    if snapshot.commit:
        _check_free_disk(settings, snapshot.folder, file_sizes)


def estimate_pod_size(settings: EngineSettings, checkpoints: list[CheckpointSize]) -> PodSize:
    num_ranks = settings.tensor_parallel
    if settings.device == "cuda":
        swap_bytes = MAX_DEFAULT_CACHE_BYTES if settings.swap_size is None else settings.swap_size
        memory_bytes = num_ranks * (GPU_RANK_BYTES + swap_bytes)
    else:
        weight_bytes = sum(checkpoint.loaded for checkpoint in checkpoints)
        # The default cache takes memory only as it fills, and a small model's fills slowly.
        cache_bytes = min(weight_bytes, MAX_DEFAULT_CACHE_BYTES)
        if settings.kv_cache_size:
            cache_bytes = num_ranks * settings.kv_cache_size
        memory_bytes = weight_bytes + cache_bytes + num_ranks * (CPU_RANK_BYTES + (settings.swap_size or 0))

    disk_bytes = sum(checkpoint.download for checkpoint in checkpoints) + SCRATCH_DISK_BYTES
    return PodSize(memory_gib=round((SERVER_BYTES + memory_bytes) / GIB), disk_gib=math.ceil(disk_bytes / GIB))


def _drafter_sizes(settings: EngineSettings) -> list[CheckpointSize]:
    sizes = []
    for drafter in settings.drafters:
        if drafter.name:
            with suppress(StartError):  # The engine says what is wrong with a drafter.
                snapshot = hub.fetch(drafter.name, drafter.revision, weights=False)
                sizes.append(
                    _checkpoint_size(snapshot, hub.weight_file_sizes(drafter.name, snapshot), settings.weights)
                )
    return sizes


def _checkpoint_size(
    snapshot: hub.ModelSnapshot, file_sizes: dict[str, int], weights: str, num_stages: int = 1
) -> CheckpointSize:
    total_bytes = sum(file_sizes.values())
    stage_bytes = total_bytes // num_stages
    # A stage downloads only the files that have its layers. The first and the last of those hold other layers too.
    download_bytes = min(total_bytes, stage_bytes + 2 * max(file_sizes.values(), default=0))
    return CheckpointSize(
        download=download_bytes if snapshot.commit else 0,
        loaded=round(stage_bytes * _loaded_share(snapshot.folder, weights)),
    )


def _loaded_share(folder: Path, weights: str) -> float:
    """The size of the weights in memory, as a share of their size in the files."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        merged = config | text_config(config)
        stored_bytes = STORED_BYTES_BY_DTYPE[merged.get("dtype") or merged["torch_dtype"]]
    except (OSError, ValueError, LookupError, TypeError):
        return 1.0  # The engine says what is wrong with the file.
    if "quantization_config" in merged:
        return 1.0
    return (2 if weights == "checkpoint" else 1) / stored_bytes


def _check_free_disk(settings: EngineSettings, folder: Path, file_sizes: dict[str, int]) -> None:
    """Refuses a download that would fill the disk, which makes a node evict other pods too."""
    cached_bytes = sum(size for name, size in file_sizes.items() if (folder / name).exists())
    missing_bytes = sum(file_sizes.values()) // settings.pipeline_parallel - cached_bytes
    if missing_bytes <= 0:
        return
    free_bytes = shutil.disk_usage(folder).free
    if missing_bytes > free_bytes:
        raise StartError(
            f"Model {settings.model!r} needs {missing_bytes / GIB:.1f} GiB more of the cache's disk, "
            f"which has {free_bytes / GIB:.1f} GiB free.",
            Exit.DISK_FULL,
        )
