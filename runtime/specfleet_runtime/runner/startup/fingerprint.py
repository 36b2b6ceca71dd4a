"""A digest of all that decides the bits of an engine's logits. Only an engine with the same may continue its streams.

K, the drafters, the batch's limits and the cache's size are left out, since they change no bit.
"""

import hashlib
import platform
from importlib import metadata, util
from pathlib import Path

import torch

from specfleet_api.settings import EngineSettings
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.spec_decode.drafters.interface import TargetModel

PACKAGES = ("specfleet_kernels", "specfleet_protocol", "specfleet_runtime")
LIBRARIES = ("torch", "numpy", "triton", "numba", "llvmlite", "llguidance", "tokenizers", "transformers")
METADATA_SUFFIXES = (".json", ".jinja", ".model")
NUM_WEIGHT_SAMPLES = 256  # of each file. Reading all of a large model again would add minutes to its start.
SAMPLE_BYTES = 256
DIGEST_BYTES = 7  # Ranks exchange a digest as a signed 64-bit integer.


def engine_fingerprint(settings: EngineSettings, target: TargetModel, process_group: ProcessGroup | None) -> str:
    """Every rank must call this, since the stages of a pipeline may be on different kinds of processor."""
    model = target.model
    checkpoint = target.checkpoint
    adapter = checkpoint.adapter
    own = _digest(
        checkpoint.commit or _folder_digest(checkpoint.folder),
        adapter and (adapter.commit or _folder_digest(adapter.folder)),
        (model.weight_format_name, model.activations, target.kv_cache_dtype, model.max_model_len),
        (settings.weights, settings.tensor_parallel, settings.pipeline_parallel),
        _code_digest(),
        [_version(library) for library in LIBRARIES],
        _processor(model.load_config.kernels.device),
    )
    if process_group is None:
        return f"{own:x}"

    own_stage = process_group.shard.pp_rank
    absent = 2 ** (8 * DIGEST_BYTES)
    stages = range(settings.pipeline_parallel)
    return f"{_digest([process_group.all_reduce_min(own if stage == own_stage else absent) for stage in stages]):x}"


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=DIGEST_BYTES).digest())


def _folder_digest(folder: Path) -> str:
    """It does not depend on the folder's path or on its files' times, which differ from one copy to another."""
    digest = hashlib.blake2s()
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        if path.suffix in METADATA_SUFFIXES:
            digest.update(path.name.encode() + path.read_bytes())
        elif path.suffix == ".safetensors":
            digest.update(path.name.encode() + _samples(path))
    return digest.hexdigest()


def _samples(path: Path) -> bytes:
    size = path.stat().st_size
    samples = [str(size).encode()]
    with path.open("rb", buffering=0) as file:
        for index in range(NUM_WEIGHT_SAMPLES):
            file.seek(size * index // NUM_WEIGHT_SAMPLES)
            samples.append(file.read(SAMPLE_BYTES))
    return b"".join(samples)


def _code_digest() -> str:
    """A version number would not tell two builds of one release apart."""
    digest = hashlib.blake2s()
    for package in PACKAGES:
        spec = util.find_spec(package)
        assert spec
        for path in sorted(Path(spec.origin or "").parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # A GPU host need not have numba, and macOS has no Triton.
        return None


def _processor(device: torch.device) -> tuple[str, ...]:
    """Even for a GPU, torch computes some tables on the host."""
    host = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    if device.type == "cuda":
        return (*host, torch.cuda.get_device_name(device))
    if util.find_spec("numba") is None:  # Then the kernels are Triton's, in its interpreter.
        return host
    from numba.core import codegen, config

    return (*host, config.CPU_NAME or "", config.CPU_FEATURES or codegen.get_host_cpu_features())
