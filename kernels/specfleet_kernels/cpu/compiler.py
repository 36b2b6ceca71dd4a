"""Compiles kernels with numba, and caches the machine code on disk."""

import hashlib
import inspect
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

import numba
from numba import types
from numba.core.caching import FunctionCache
from torch import Tensor

from specfleet_kernels import math_utils

# numba notices a change only in a function's own file. Naming each cache entry after all of the sources keeps one
# release from running another's code out of a shared cache.
_SOURCES = sorted([*Path(__file__).parent.rglob("*.py"), *Path(__file__).parent.parent.glob("*.py")])
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

KernelArgument = Tensor | int | float | None

# numba raises these for a cache that is full, unwritable or damaged. RuntimeError is for having no writable folder.
CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError, RuntimeError)

log = logging.getLogger(__name__)


class CpuKernel:
    """A decorator that makes a function into a C function, which the thread pool calls once for each task.

    The first parameter is the task's index, like a GPU's program id, and the second is the calling thread's scratch
    memory. The rest are integers or pointers. A float is passed as a pointer to one float32.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        function.__qualname__ += f"_{_SOURCE_DIGEST}"
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self._argument_names = list(self._parameters)[2:]
        self._compiled: Any = None

    def compile(self) -> Any:
        """Returns numba's C function. Only the first call compiles it, or loads it from the cache."""
        if self._compiled is None:
            annotations = [parameter.annotation for parameter in self._parameters.values()]
            signature = types.void(*(types.int64 if kind is int else get_args(kind)[1] for kind in annotations))
            cfunc = partial(numba.cfunc, signature, error_model="numpy", _nrt=False)
            try:
                self._compiled = cfunc(cache=True)(self._function)
            except CACHE_ERRORS as error:
                self._compiled = cfunc(cache=False)(self._function)
                _warn_of_unusable_cache(getattr(error, "strerror", None) or type(error).__name__)
                with suppress(*CACHE_ERRORS):
                    FunctionCache(self._function).flush()  # The next start then writes a damaged entry again.
        return self._compiled

    def bind(self, grid: int, scratch_floats: int = 0, **arguments: KernelArgument) -> "KernelLaunch":
        """Describes a launch of `grid` tasks, without running it."""
        ordered = tuple(arguments.pop(name) for name in self._argument_names)
        if arguments:
            raise TypeError(f"{self._function.__name__} has no parameters named {sorted(arguments)}")
        return KernelLaunch(self, grid, ordered, scratch_floats)


@dataclass(frozen=True)
class KernelLaunch:
    kernel: CpuKernel
    num_tasks: int
    arguments: tuple[KernelArgument, ...]
    scratch_floats: int  # that each thread needs


@cache
def _warn_of_unusable_cache(cause: str) -> None:
    """It is cached so that each cause is logged once, and not for every kernel."""
    log.warning("Kernels are compiled anew, because their cache cannot be used (%s). See NUMBA_CACHE_DIR.", cause)


def jit(function: Callable[..., Any]) -> Any:
    """Compiles a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(function)


jit_cdiv = jit(math_utils.cdiv)
