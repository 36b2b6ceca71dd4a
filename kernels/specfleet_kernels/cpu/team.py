"""Runs a recorded list of kernel launches on several threads, with no Python between them.

This is the CPU's counterpart of a CUDA graph. Threads claim a launch's tasks from a counter and go on once all of
them are done, so a thread that wakes late or loses its core delays the others by one task at most.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from specfleet_kernels.cpu.compiler import Kernel, kernel, routine
from specfleet_kernels.cpu.memory import allocate
from specfleet_kernels.cpu.simd import I32, I64, Bytes, Floats, at, call, retype

ARGUMENTS = 22  # every kernel is called with this many; the C convention lets it ignore the rest
COUNTERS = 16  # a launch's claimed and finished counts each have a cache line
SPINS = 4000  # reads of a counter, some microseconds, before a waiting thread offers its core to others

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)  # a call through it releases the GIL


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    tasks: int
    arguments: tuple[Tensor | int | float | None, ...]
    scratch: int = 0  # floats that each thread needs


@intrinsic
def add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda c, b, s, args: b.atomic_rmw("add", args[0], args[1], "acq_rel")


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda c, b, s, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda c, b, s, args: call(b, "sched_yield", I32)


@intrinsic
def _invoke(_: Any, launch: Any, task: Any, scratch: Any) -> Any:
    def codegen(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        address, _, *arguments = (b.load(b.gep(args[0], [I64(i)])) for i in range(2 + ARGUMENTS))
        kind = ir.FunctionType(ir.VoidType(), [I64, args[2].type, *[I64] * ARGUMENTS])
        b.call(b.inttoptr(address, kind.as_pointer()), [args[1], args[2], *arguments])

    return types.void(launch, types.int64, scratch), codegen


@routine
def wait_for(counter: Any, least: int) -> None:
    spins = 0
    while _read(counter) < least:
        spins += 1
        if spins > SPINS:
            _yield_core()


@kernel
def _work(count: int, scratch: Floats, table: Bytes, counters: Bytes) -> None:
    for index in range(count):
        launch = at(retype(table, np.int64), index * (2 + ARGUMENTS))
        claimed = at(retype(counters, np.int64), index * COUNTERS)
        finished, tasks, done = at(claimed, COUNTERS // 2), launch[1], 0
        task = add(claimed, 1)
        while task < tasks:
            _invoke(launch, task, scratch)
            done, task = done + 1, add(claimed, 1)
        add(finished, done)
        wait_for(finished, tasks)


def is_first_start() -> bool:
    """Whether numba's cache lacked the kernels of this release, for this processor."""
    return not _work().cache_hits


class Team:
    def __init__(self, threads: int) -> None:
        _work()  # compiled here, before two threads can ask for it
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "kernels")
        self._scratch = np.empty((threads, 0), np.float32)

    def program(self, launches: list[Launch]) -> Callable[[], None]:
        table = np.zeros((len(launches), 2 + ARGUMENTS), np.int64)
        for row, launch in zip(table, launches, strict=True):
            words = [_word(argument) for argument in launch.arguments]
            row[: 2 + len(words)] = launch.kernel().address, launch.tasks, *words
        if (floats := max(launch.scratch for launch in launches)) > self._scratch.shape[1]:
            self._scratch = allocate((self.threads, -(-floats // 16) * 16), torch.float32).numpy()
        # Hundreds of programs are kept. Their thousands of views would weigh on memory and on the garbage collector.
        owners = {x.untyped_storage() for launch in launches for x in launch.arguments if isinstance(x, Tensor)}
        return lambda: self._run(table, owners)

    def _run(self, table: np.ndarray, owners: set[torch.UntypedStorage]) -> None:
        """`owners` keeps alive the memory that `table` points to."""
        counters = np.zeros((len(table), COUNTERS), np.int64)  # new each time: a late helper may hold the last
        for scratch in self._scratch[1:]:
            self._helpers.submit(_join, table, counters, scratch)
        _join(table, counters, self._scratch[0])


def _word(argument: Tensor | int | float | None) -> int:
    if isinstance(argument, float):
        argument = _constant(argument)
    return argument.data_ptr() if isinstance(argument, Tensor) else argument or 0


@cache
def _constant(value: float) -> Tensor:
    """Floats go by address, since C passes them in other registers than integers."""
    return torch.tensor(value, dtype=torch.float32)


def _join(table: np.ndarray, counters: np.ndarray, scratch: np.ndarray) -> None:
    _ENTRY(_work().address)(len(table), scratch.ctypes.data, table.ctypes.data, counters.ctypes.data)
