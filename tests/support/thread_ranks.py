"""A model split over tensor ranks. Threads stand in for the ranks, which makes eight of them cheap."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.adapter.checkpoint import open_checkpoint
from specfleet_runtime.loading.config import LoadConfig, Shard
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.models import registry
from transformers_reference import read_with


class ThreadCommunicator:
    shares_memory = False

    def __init__(self, kernels, rank, parts, barrier):
        self._kernels = kernels
        self._rank = rank
        self._parts = parts
        self._barrier = barrier

    def gather(self, part, out):
        def exchange():
            self._exchange(part, lambda sent: torch.stack(sent, 1, out=out))
            part.zero_()

        self._kernels.run_torch_op(exchange)

    def all_to_all(self, slices, slice_lens, out):
        self._exchange(slices.split(slice_lens), lambda sent: torch.stack([each[self._rank] for each in sent], out=out))

    def all_gather_in_place(self, rows):
        self._exchange(rows[self._rank].clone(), lambda sent: torch.stack(sent, out=rows))

    def _exchange(self, part, receive):
        self._parts[self._rank] = part
        self._barrier.wait()
        receive(self._parts)
        self._barrier.wait()


def read_sharded(folder, ranks, fp8=False, fp8_cache=False, *, tokens, adapter=None, weight_format=BF16):
    """The log-probabilities after each token, which every rank must agree on."""
    parts = [None] * ranks
    barrier = threading.Barrier(ranks)

    def forward(rank):
        kernels = CpuKernels(1)
        shard = Shard(rank, ranks, communicator=ThreadCommunicator(kernels, rank, parts, barrier))
        try:
            model = registry.load(
                open_checkpoint(str(folder), None, adapter, None),
                LoadConfig(kernels, FP8 if fp8 else weight_format, 96, shard=shard),
            )
            return read_with(model, tokens, fp8_cache)
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(forward, range(ranks))
    assert all(torch.equal(first, other) for other in others)
    return first
