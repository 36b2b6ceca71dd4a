"""Runs a recorded list of kernel launches on several threads, with no Python between them.

This is the CPU's counterpart of a CUDA graph. The launches become rows of a table, which every thread walks in order.
Threads claim a launch's tasks from an atomic counter, and go on to the next launch once all of its tasks are finished.
They wait for tasks and not for each other, so a thread that wakes late or loses its core delays the others by one task
at most.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from specfleet_kernels.cpu import memory
from specfleet_kernels.cpu.compiler import CpuKernel, KernelArgument, KernelLaunch, jit
from specfleet_kernels.cpu.simd import I32, I64, LANES, BytePtr, F32Ptr, emit_call, ptr_add, ptr_cast
from specfleet_kernels.math_utils import cdiv

MAX_ARGUMENTS = 32  # Every kernel is called with this many, and the C calling convention lets it ignore the rest.
# A row of the launch table is int64: the kernel's address, the number of tasks, and the arguments.
TABLE_ROW_WORDS = 2 + MAX_ARGUMENTS
# A launch counts its claimed and its finished tasks in two int64, each on a cache line of its own.
CACHE_LINE_WORDS = memory.CACHE_LINE_BYTES // 8
COUNTER_ROW_WORDS = 2 * CACHE_LINE_WORDS
MAX_SPINS = 4000  # reads of a counter, which take some microseconds, before a waiting thread yields its core

# The type of `_worker_loop`. A call through ctypes releases the GIL.
_WorkerFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class KernelThreadPool:
    """The calling thread is one of the `num_threads`."""

    def __init__(self, num_threads: int) -> None:
        _worker_loop.compile()  # Otherwise two threads could try to compile it at once.
        self.num_threads = num_threads
        self._executor = ThreadPoolExecutor(max(num_threads - 1, 1), thread_name_prefix="kernels")
        self._scratch = np.empty((num_threads, 0), np.float32)

    def build_graph(self, launches: list[KernelLaunch]) -> Callable[[], None]:
        """Returns a function that runs the launches in order, and returns when they have finished."""
        table = np.zeros((len(launches), TABLE_ROW_WORDS), np.int64)
        for row, launch in zip(table, launches, strict=True):
            words = [launch.kernel.compile().address, launch.num_tasks, *map(_to_word, launch.arguments)]
            row[: len(words)] = words

        scratch_floats = max(launch.scratch_floats for launch in launches)
        if scratch_floats > self._scratch.shape[1]:
            shape = (self.num_threads, cdiv(scratch_floats, LANES) * LANES)
            self._scratch = memory.allocate(shape, torch.float32).numpy()

        # The graph holds storages and not tensors. Hundreds of graphs are kept, and their thousands of views would
        # weigh on memory and on the garbage collector.
        storages = {x.untyped_storage() for launch in launches for x in launch.arguments if isinstance(x, Tensor)}
        return lambda: self._run(table, storages)

    def _run(self, table: np.ndarray, storages: set[torch.UntypedStorage]) -> None:
        """`storages` is passed only to keep alive the memory that `table` points to."""
        # Each run has new counters, because a thread that woke late may still be reading those of the last run.
        counters = np.zeros((len(table), COUNTER_ROW_WORDS), np.int64)
        for scratch in self._scratch[1:]:
            self._executor.submit(_run_worker, table, counters, scratch)
        _run_worker(table, counters, self._scratch[0])


def is_first_start() -> bool:
    """Whether numba's cache lacked the kernels of this release, for this processor."""
    return not _worker_loop.compile().cache_hits


def _to_word(argument: KernelArgument) -> int:
    if isinstance(argument, float):
        return _float_constant(argument).data_ptr()
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return 0 if argument is None else argument


@cache
def _float_constant(value: float) -> Tensor:
    """Floats are passed by address, because C passes them in other registers than integers."""
    return torch.tensor(value, dtype=torch.float32)


def _run_worker(table: np.ndarray, counters: np.ndarray, scratch: np.ndarray) -> None:
    worker_loop = _WorkerFunction(_worker_loop.compile().address)
    worker_loop(len(table), scratch.ctypes.data, table.ctypes.data, counters.ctypes.data)


@CpuKernel
def _worker_loop(num_launches: int, scratch: F32Ptr, table: BytePtr, counters: BytePtr) -> None:
    for index in range(num_launches):
        launch = ptr_add(ptr_cast(table, np.int64), index * TABLE_ROW_WORDS)
        num_tasks = launch[1]
        num_claimed = ptr_add(ptr_cast(counters, np.int64), index * COUNTER_ROW_WORDS)
        num_finished = ptr_add(num_claimed, CACHE_LINE_WORDS)

        num_finished_here = 0
        task = atomic_add(num_claimed, 1)
        while task < num_tasks:
            _call_kernel(launch, task, scratch)
            num_finished_here += 1
            task = atomic_add(num_claimed, 1)

        atomic_add(num_finished, num_finished_here)
        spin_until_at_least(num_finished, num_tasks)


@jit
def spin_until_at_least(counter: Any, value: int) -> None:
    num_spins = 0
    while _atomic_load(counter) < value:
        num_spins += 1
        if num_spins > MAX_SPINS:
            _sched_yield()


@intrinsic
def atomic_add(_: Any, counter: Any, amount: Any) -> Any:
    """Returns the value from before the addition."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", args[0], args[1], "acq_rel")

    return types.int64(counter, types.int64), codegen


@intrinsic
def _atomic_load(_: Any, counter: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.load_atomic(args[0], "acquire", align=8)

    return types.int64(counter), codegen


@intrinsic
def _sched_yield(_: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_call(builder, "sched_yield", I32)

    return types.int32(), codegen


@intrinsic
def _call_kernel(_: Any, launch: Any, task: Any, scratch: Any) -> Any:
    """Runs one task of the launch in a row of the table."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        row, task_index, scratch_pointer = args
        address, _, *arguments = (builder.load(builder.gep(row, [I64(i)])) for i in range(TABLE_ROW_WORDS))
        kernel_type = ir.FunctionType(ir.VoidType(), [I64, scratch_pointer.type, *[I64] * MAX_ARGUMENTS])
        builder.call(builder.inttoptr(address, kernel_type.as_pointer()), [task_index, scratch_pointer, *arguments])

    return types.void(launch, types.int64, scratch), codegen
