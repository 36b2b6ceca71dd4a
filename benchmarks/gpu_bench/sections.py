"""Runs a section in a process of its own, since a CUDA fault spoils its process and the largest model needs the card.

Importing this does not import torch.
"""

import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from gpu_bench.figures import Figure
from gpu_bench.sizes import Sizes
from specfleet_api.pod import StartError

# Each takes a `Bench` and yields figures. The first always runs, since others are judged against it.
SECTIONS = {
    "bandwidth": "gpu_bench.card:bandwidth",
    "server": "gpu_bench.served:latency",
    "decode": "gpu_bench.decode:plain",
    "bits": "gpu_bench.bits:compare",
    "speculation": "gpu_bench.decode:speculative",
    "linear": "gpu_bench.linear:speed",
    "invariance": "gpu_bench.linear:invariance_cost",
    "experts": "gpu_bench.experts:speed",
    "attention": "gpu_bench.attention:speed",
}
LIMIT_SECONDS = 240  # for a section, so that one that hangs leaves time for the rest
EXIT_SECONDS = 10


def run_here(section: str, sizes: Sizes, bandwidth: float) -> Iterator[Figure]:
    return _measure(section, SECTIONS[section], sizes, bandwidth)


def _measure(section: str, function: str, sizes: Sizes, bandwidth: float) -> Iterator[Figure]:
    try:
        from gpu_bench.bench import Bench

        yield from pkgutil.resolve_name(function)(Bench(sizes, bandwidth))
    except ModuleNotFoundError as error:
        yield _failure(section, f"it needs the module {error.name}")
    except StartError as error:
        yield _failure(section, error.message)
    except Exception as error:
        traceback.print_exc()
        yield _failure(section, f"{type(error).__name__}: {error}"[:500])


def run_apart(section: str, sizes: Sizes, bandwidth: float) -> Iterator[Figure]:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + LIMIT_SECONDS
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(theirs, section, SECTIONS[section], sizes, bandwidth))
    process.start()
    theirs.close()
    assert process.pid
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (figure := ours.recv()) is None:
                return
            yield figure
        yield _failure(section, f"it was stopped after {LIMIT_SECONDS} s")
    except EOFError:
        process.join(EXIT_SECONDS)
        yield _failure(section, f"its process died with code {process.exitcode}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _child(connection: Connection, section: str, function: str, sizes: Sizes, bandwidth: float) -> None:
    os.setpgrp()  # so that a server or a compiler that it started ends with it
    for figure in _measure(section, function, sizes, bandwidth):
        connection.send(figure)
    connection.send(None)


def _failure(section: str, reason: str) -> Figure:
    return Figure(f"Section {section}", None, "", note=reason)
