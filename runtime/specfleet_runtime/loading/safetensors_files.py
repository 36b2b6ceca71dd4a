"""Finds tensors in safetensors files, and maps them into memory one at a time.

The safetensors library maps a whole file, whose pages then count as our memory until it is closed. Opening the file
anew for each tensor would avoid that, but would parse its header thousands of times for a mixture of experts. So the
library only validates the files here.
"""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
# These hold a 4-bit matrix's codes, exponents or indices, which mean nothing without its format.
PACKED_DTYPES = {"U8": torch.uint8, "I32": torch.int32, "I64": torch.int64, "F8_E8M0": torch.float8_e8m0fnu}
HEADER_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class StoredTensor(NamedTuple):
    path: Path
    dtype: str  # as the header names it
    shape: tuple[int, ...]
    offset_bytes: int  # from the start of the file

    def map(self) -> Tensor:
        dtype = (DTYPES | PACKED_DTYPES)[self.dtype]
        num_elements = math.prod(self.shape)
        lead_bytes = self.offset_bytes % mmap.ALLOCATIONGRANULARITY  # A mapping must start on such a boundary.

        with self.path.open("rb") as file:
            region = mmap.mmap(
                file.fileno(),
                length=lead_bytes + num_elements * dtype.itemsize,
                access=mmap.ACCESS_COPY,
                offset=self.offset_bytes - lead_bytes,
            )
        return torch.frombuffer(region, dtype=dtype, count=num_elements, offset=lead_bytes).view(self.shape)


def read_index(path: Path) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    weight_map: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
    files_elsewhere = [file for file in set(weight_map.values()) if Path(file).name != file]
    if files_elsewhere:
        raise ValueError(f"it names {min(files_elsewhere)!r}, which is not beside it")
    return weight_map


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "np") as validated, path.open("rb") as file:
        names = validated.keys()
        header_bytes = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()

    tensors = {}
    for name in names:
        entry = header[name]
        offset_bytes = data_start + entry["data_offsets"][0]
        tensors[name] = StoredTensor(path, entry["dtype"], tuple(entry["shape"]), offset_bytes)
    return tensors
