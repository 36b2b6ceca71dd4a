"""From a server's command to its being ready."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import launcher
from timing import serving
from timing.commands import ENVIRONMENT, importing
from timing.inputs import MODEL
from timing.table import CLI, Row, repeated


def _start(*arguments: object, **environment: str) -> float:
    started = time.perf_counter()
    with launcher.Launched([launcher.SPECFLEET, *arguments], ENVIRONMENT | environment) as launched:
        launched.ready()
        return time.perf_counter() - started


def measure() -> Iterator[Row]:
    serve = "serve", MODEL, *launcher.FREE_PORTS, "--device=cpu", "--weights=fp8", "--drain-timeout=0"
    libraries = importing("torch", "numba", "transformers")
    with tempfile.TemporaryDirectory() as kernels:  # empty, as in a new pod
        start = partial(_start, NUMBA_CACHE_DIR=kernels)
        yield Row("Start: `serve`", {CLI: repeated(partial(start, *serve), 2)}, libraries)
        pool = partial(start, "pool", MODEL, "--grpc-port=0", "--device=cpu")
        yield Row("Start: `pool`, with compiled kernels", {CLI: repeated(pool, 1)}, libraries)
    with serving.server() as served:
        command = "gateway", "--port=0", "--drain-timeout=0", serving.backend(served.ready())
        for what, level, modules in (("", "secrets", ()), (" with names", "personal-data", ("spacy",))):
            cell = repeated(partial(_start, *command, f"--redact={level}"), 1)
            yield Row(f"Start: `gateway`{what}", {CLI: cell}, importing("aiohttp", "grpc", "pydantic", *modules))
