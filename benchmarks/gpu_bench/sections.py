"""Runs each section in a process of its own, since a CUDA fault spoils its process and some sections fill the card.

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
from gpu_bench.sizes import BenchSizes
from specfleet_api.pod import StartError

# Each function takes a `Bench` and yields figures. The first always runs, since others are judged against it. The most
# important come next, in case the run's time ends.
SECTIONS = {
    "bandwidth": "gpu_bench.bandwidth:measure",
    "throughput": "gpu_bench.throughput:measure",
    "speculation": "gpu_bench.speculation:measure",
    "decode": "gpu_bench.decode:measure",
    "bits": "gpu_bench.bits:measure",
    "server": "gpu_bench.server_latency:measure",
    "prefill": "gpu_bench.attention:measure_prefill",
    "attention": "gpu_bench.attention:measure_decode",
    "linear": "gpu_bench.linear:measure_fp8",
    "invariance": "gpu_bench.linear:measure_invariance_cost",
    "experts": "gpu_bench.experts:measure",
    "4-bit": "gpu_bench.linear:measure_four_bit",
    "latent": "gpu_bench.latent_attention:measure",
    "gated-delta": "gpu_bench.gated_delta:measure",
    "elementwise": "gpu_bench.elementwise:measure",
}
EXIT_SECONDS = 10
MAX_NOTE_LENGTH = 500


def run_in_this_process(section: str, sizes: BenchSizes, bytes_per_second: float, _: float) -> Iterator[Figure]:
    """For tests. It cannot stop a section that takes too long."""
    return _measure(section, SECTIONS[section], sizes, bytes_per_second)


def run_in_subprocess(section: str, sizes: BenchSizes, bytes_per_second: float, max_seconds: float) -> Iterator[Figure]:
    deadline = time.monotonic() + max_seconds
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_figures, args=(sender, section, SECTIONS[section], sizes, bytes_per_second))
    process.start()
    sender.close()
    assert process.pid

    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            figure = receiver.recv()
            if figure is None:
                return
            yield figure
        yield _failure(section, f"it was stopped after {max_seconds:.0f} s")
    except EOFError:
        process.join(EXIT_SECONDS)
        yield _failure(section, f"its process died with code {process.exitcode}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _send_figures(sender: Connection, section: str, function: str, sizes: BenchSizes, bytes_per_second: float) -> None:
    os.setpgrp()  # A server or a compiler that the section starts then ends with it.
    for figure in _measure(section, function, sizes, bytes_per_second):
        sender.send(figure)
    sender.send(None)


def _measure(section: str, function: str, sizes: BenchSizes, bytes_per_second: float) -> Iterator[Figure]:
    try:
        from gpu_bench.bench import Bench

        yield from pkgutil.resolve_name(function)(Bench(sizes, bytes_per_second))
    except ModuleNotFoundError as error:
        yield _failure(section, f"it needs the module {error.name}")
    except StartError as error:
        yield _failure(section, error.message)
    except Exception as error:
        traceback.print_exc()
        yield _failure(section, describe_error(error))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:MAX_NOTE_LENGTH]


def _failure(section: str, reason: str) -> Figure:
    return Figure(f"Section {section}", None, "", note=reason)
