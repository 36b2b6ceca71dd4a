"""The engine's process. Importing this does not import torch, so that the server can name `run` and stay small."""

import contextlib
import gc
import signal
from multiprocessing.connection import Connection

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine.messages import Ready, Report


def run(settings: EngineSettings, connection: Connection) -> None:
    """Serves until the connection closes. Signals are the server's to handle, since it must drain first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            _serve(settings, connection)
        except StartError as error:
            connection.send(error)


def _serve(settings: EngineSettings, connection: Connection) -> None:
    import torch

    from specfleet_runtime.engine.engine import Engine
    from specfleet_runtime.runner.machine import choose_kernels

    try:
        engine = Engine(settings, choose_kernels(settings.device))
    except torch.OutOfMemoryError as error:
        raise StartError(f"Model {settings.model!r} and its KV cache do not fit in the GPU's memory.") from error
    gc.collect()
    gc.freeze()  # a full collection over the libraries' objects would pause a step for a tenth of a second
    connection.send(Ready(engine.info, engine.stats()))
    while True:
        if engine.scheduler.idle:
            engine.obey(connection.recv())
        while connection.poll():
            engine.obey(connection.recv())
        connection.send(Report(engine.step(), engine.stats()))
