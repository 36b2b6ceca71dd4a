"""The main loop of the engine's process.

Importing this does not import torch, so that the server can refer to `run` and stay small.
"""

import contextlib
import gc
import math
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.engine.messages import EngineOutputs, EngineReady, LearnedDrafter

if TYPE_CHECKING:
    from specfleet_runtime.distributed.process_group import ProcessGroup
    from specfleet_runtime.engine.engine import Engine

STATS_INTERVAL_SECONDS = 0.05  # Pickling the statistics after every step would slow a GPU's steps.
IDLE_INTERVAL_SECONDS = 1  # An idle engine still reports, to show that it is alive and how its draft pool is doing.


def run(settings: EngineSettings, connection: Connection) -> None:
    """Serves until the connection closes."""
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            serve(load_engine(settings), connection)
        except StartError as error:
            connection.send(error)


def load_engine(settings: EngineSettings, process_group: "ProcessGroup | None" = None) -> "Engine":
    # The libraries' objects all stay alive, and searching them for garbage would take most of a second.
    gc.disable()
    from specfleet_runtime.engine.engine import Engine
    from specfleet_runtime.runner.startup.backend import choose_kernels

    gc.freeze()
    gc.enable()

    with loading(settings):
        kernels = process_group.kernels if process_group else choose_kernels(settings.device)
        return Engine(settings, kernels, process_group)


@contextlib.contextmanager
def loading(settings: EngineSettings) -> Iterator[None]:
    """Wraps the loading of a model, and afterwards tunes the process for running steps."""
    import torch

    from specfleet_kernels.interface import ScratchMemoryError

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(f"Model {settings.model!r} and its KV cache do not fit in the GPU's memory.") from error
    except ScratchMemoryError as error:
        raise StartError(f"{error}: lower maxNumBatchedTokens, which is --max-num-batched-tokens.") from error

    torch.set_num_threads(1)  # torch does little in a step, and its idle threads would spin on the kernels' cores.
    gc.collect()
    gc.freeze()  # A full collection over the libraries' objects would pause a step for a tenth of a second.


def serve(engine: "Engine", connection: Connection) -> NoReturn:
    """Runs steps and sends their outputs, until the connection raises."""

    def poll_commands() -> None:
        while connection.poll():
            engine.handle(connection.recv())

    def learn() -> bool:
        has_worked = engine.learn()
        weights = engine.learner.take_new_weights()
        if weights is not None:
            connection.send(LearnedDrafter(weights))
        return has_worked

    def wait_for_commands() -> None:
        """Learns meanwhile, if there is anything to learn."""
        report_at = time.monotonic() + IDLE_INTERVAL_SECONDS
        while time.monotonic() < report_at and not connection.poll() and learn():
            pass
        connection.poll(max(report_at - time.monotonic(), 0))

    connection.send(EngineReady(engine.info, engine.stats()))
    stats_sent_at = time.monotonic()
    while True:
        if engine.is_idle:
            wait_for_commands()
            poll_commands()
            stats_sent_at = -math.inf  # Otherwise a short request could come and go while the statistics said idle.
        else:
            learn()

        outputs = engine.step(poll_commands)

        stats_are_old = time.monotonic() - stats_sent_at > STATS_INTERVAL_SECONDS
        if stats_are_old or engine.is_idle or any(output.is_finished for output in outputs):
            connection.send(EngineOutputs(outputs, engine.stats()))
            stats_sent_at = time.monotonic()
        else:
            connection.send(EngineOutputs(outputs, stats=None))
