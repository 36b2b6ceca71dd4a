"""Compiles kernels with numba, and keeps the machine code on disk."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numba
from numba import types

# numba notices a change only in a function's own file. Naming each cache entry after all of the sources keeps one
# release from running another's code out of a shared cache.
_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.parent.glob("*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

Kernel = Callable[[], Any]


def routine(function: Callable[..., Any]) -> Any:
    """A part of a kernel."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(function)


def kernel(function: Callable[..., None]) -> Kernel:
    """A C function of (task, the thread's scratch floats, pointers and integers...), compiled on first use."""
    function.__qualname__ += f"_{_DIGEST}"
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    signature = types.void(*(types.int64 if kind is int else get_args(kind)[1] for kind in annotations))
    return cache(lambda: numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function))
