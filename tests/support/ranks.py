"""A sharded engine whose driver is this process, and whose workers are real processes."""

import multiprocessing
import os
import socket
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from engine_harness import Harness
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_runtime.distributed.control import DriverControl
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.distributed.rank_info import RankInfo
from specfleet_runtime.distributed.rank_process import run_worker
from specfleet_runtime.server.processes.supervisor import LOOPBACK, interface_of

GLOO = {"SPECFLEET_SHARED_MEMORY": "0"}  # In this environment a CPU makes the same collectives as a GPU.


def rank_info(rank):
    # Each rank counts as alone, or its share of memory would be set against the peak of all the tests before this one.
    return RankInfo(rank, local_rank=0, num_local_ranks=1, loopback_interface=interface_of(LOOPBACK))


@contextmanager
def sharded(model, tp_size, pp_size, drafters, environment=None, **settings):
    """Yields the driver's `Harness`."""
    settings = {"kv_cache_size": 4 << 20, "tensor_parallel": tp_size, "pipeline_parallel": pp_size} | settings
    named_drafters = tuple(drafter for drafter in drafters if isinstance(drafter, DrafterSettings))
    engine_settings = EngineSettings(str(model), device="cpu", drafters=named_drafters, **settings)
    context = multiprocessing.get_context("spawn")

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1"} | (environment or {})))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        driver_ends = {}
        for rank in range(1, tp_size * pp_size):
            driver_ends[rank], worker_end = socket.socketpair()
            worker = context.Process(target=run_worker, args=(rank_info(rank), worker_end, engine_settings))
            with worker_end:
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)

        control = DriverControl(driver_ends, on_failure=print)
        process_group = ProcessGroup(engine_settings, rank_info(0), control)
        stack.callback(dist.destroy_process_group)
        yield Harness(process_group.kernels, model, drafters, process_group=process_group, **settings)
