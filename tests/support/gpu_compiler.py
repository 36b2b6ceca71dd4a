"""Compiles kernels for a GPU that need not be there, through the real launchers and Triton's own specialisation.

A `launch` is a function that takes a launcher and calls operations with it, on CPU tensors that are never read.
`record_launches` returns its grids and arguments, and a `CompilerPool` its kernels. A process that has Triton's
interpreter on cannot compile, so worker processes do that. A launch that is to be compiled must therefore be defined in
a module that they can import, such as those in `gpu_cases`.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from specfleet_kernels.gpu.launcher import TritonLauncher

MAX_WORKERS = 4
WORKER_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
FP8_DTYPES = (torch.uint8, torch.float8_e4m3fn)


class RecordedLaunch(NamedTuple):
    name: str
    grid: tuple
    arguments: dict  # by name, with the compiler's options

    @property
    def num_programs(self):
        return torch.Size(self.grid).numel()


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    options: dict  # the first launch's arguments that are not tensors, such as BLOCK_M and num_warps
    fp8_arguments: frozenset  # the names of the tensors that hold FP8
    shared_bytes: int
    tensor_memory_columns: int
    num_registers: int
    spilled_bytes: int
    ttgir: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)

    @functools.cached_property
    def sass(self):
        return _cuobjdump("-sass", self.cubin)


def record_launches(launch, arch):
    """The kernels that `launch` starts, in order. Nothing is compiled or run."""
    launcher = _RecordingLauncher(arch)
    launch(launcher)
    return launcher.launches


def assemble(ptx, arch):
    """The machine code of some PTX, from the assembler that Triton uses for this architecture."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([get_ptxas(arch).path, f"--gpu-name=sm_{arch}a", source, "-o", cubin], check=True)
        return _cuobjdump("-sass", cubin.read_bytes())


class CompilerPool:
    """Compiles launches side by side. The workers take `environment` on top of this process's own."""

    def __init__(self, **environment):
        self._environment = WORKER_ENVIRONMENT | environment
        num_workers = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
        self._executor = ProcessPoolExecutor(num_workers, multiprocessing.get_context("spawn"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._executor.shutdown(cancel_futures=True)

    def submit(self, launch, arch):
        """Returns a future of the distinct kernels that `launch` starts, in order."""
        with mock.patch.dict(os.environ, self._environment):  # The executor starts its workers as jobs arrive.
            return self._executor.submit(_compile_in_worker, launch, arch)


class _RecordingLauncher(TritonLauncher):
    def __init__(self, arch):
        super().__init__(torch.device("cpu"), arch)
        self.launches = []

    def run_kernel(self, kernel, grid, args, options):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        self.launches.append(RecordedLaunch(kernel.fn.__name__, grid, arguments))


class _CompilingLauncher(TritonLauncher):
    def __init__(self, arch):
        super().__init__(torch.device("cpu"), arch)
        self.kernels_by_hash = {}

    def run_kernel(self, kernel, grid, args, options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self.kernels_by_hash:
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
            self.kernels_by_hash[compiled.hash] = _describe(compiled, arguments)


def _compile_in_worker(launch, arch):
    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps a target for each device, so each architecture is a device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, warp_size=32),
    )
    triton.runtime.driver.set_active(driver)

    launcher = _CompilingLauncher(arch)
    launch(launcher)
    return list(launcher.kernels_by_hash.values())


def _describe(compiled, arguments):
    usage = _cuobjdump("-res-usage", compiled.asm["cubin"])
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    return CompiledKernel(
        name=compiled.name,
        options={name: value for name, value in arguments.items() if isinstance(value, int | float | None)},
        fp8_arguments=frozenset(name for name, tensor in tensors.items() if tensor.dtype in FP8_DTYPES),
        shared_bytes=compiled.metadata.shared,
        tensor_memory_columns=compiled.metadata.tmem_size or 0,
        num_registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled_bytes=int(re.search(r"STACK:(\d+)", usage)[1]),
        ttgir=compiled.asm["ttgir"],
        ptx=compiled.asm["ptx"],
        cubin=compiled.asm["cubin"],
    )


def _cuobjdump(option, cubin):
    program = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # It runs nvdisasm, which Triton keeps in the same folder.
        return subprocess.check_output([program, option, file.name], text=True, env={"PATH": str(program.parent)})
