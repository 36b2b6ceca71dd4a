"""A CPU that behaves as a GPU does towards the host: it runs no queued work until the host waits for it.

That is the latest that a GPU may run it. So code that reuses a staging buffer, a page or an entry of the token buffer
too early gives wrong results here, and so does code that looks at a result without waiting.
"""

import contextlib
from collections import deque
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer

COPYING_OPERATIONS = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class DeferredDevice(CpuKernels):
    """Create the engine within `separate_memory()`, and run its steps within `deferring()`."""

    def __init__(self):
        super().__init__(1)
        self.num_waits = 0
        self.num_queued = 0  # Each graph counts once, and so does each operation outside a graph.
        self.is_deferring = False
        self._queue = deque()

    def capture(self, launch):
        with self._running():
            replay = super().capture(launch)
        return partial(self.enqueue, replay)

    def copy_slots(self, cache, sources, targets):
        self.enqueue(partial(super().copy_slots, cache, sources, targets))

    def enqueue(self, work):
        if self.is_deferring:
            self._queue.append(work)
            self.num_queued += 1
        else:
            work()

    @contextlib.contextmanager
    def separate_memory(self):
        """Gives each staging buffer a device side of its own, as on a GPU."""
        initialize = StagingBuffer.__init__

        def initialize_with_a_copy(buffer, device, **sizes):
            with mock.patch.object(torch.Tensor, "to", lambda tensor, device: tensor.clone()):
                initialize(buffer, device, **sizes)

        with (
            mock.patch.object(StagingBuffer, "__init__", initialize_with_a_copy),
            mock.patch.object(StagingBuffer, "warm"),
            mock.patch.object(torch.Tensor, "pin_memory", self._copy_on_host),
        ):
            yield

    @contextlib.contextmanager
    def deferring(self):
        device = self
        peek = DeviceTokenBuffer.peek

        class Event(torch.cpu.Event):
            def record(self, stream=None):
                self.num_queued = device.num_queued

            def synchronize(self):
                device._wait(self.num_queued)

        def wait_and_peek(token_buffer):
            self._wait(self.num_queued)
            return peek(token_buffer)

        self.is_deferring = True
        with (
            mock.patch.object(torch.cpu, "Event", Event),
            mock.patch.object(DeviceTokenBuffer, "peek", wait_and_peek),
            mock.patch.object(torch.Tensor, "pin_memory", self._copy_on_host),
            _DeferTorch(self),
        ):
            yield
        self.is_deferring = False

    @property
    def _copy_on_host(self):
        def copy(tensor):
            with self._running():
                return tensor.clone()

        return copy

    def _wait(self, num_queued):
        """Runs what was queued up to the given count, and nothing later."""
        self.num_waits += 1
        with self._running():
            while self.num_queued - len(self._queue) < num_queued:
                self._queue.popleft()()

    @contextlib.contextmanager
    def _running(self):
        was_deferring = self.is_deferring
        self.is_deferring = False
        yield
        self.is_deferring = was_deferring


class _DeferTorch(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view or not self._device.is_deferring:
            return operation(*args, **kwargs)

        if operation in COPYING_OPERATIONS:
            copy = torch.zeros_like(args[0])
            self._device.enqueue(partial(copy.copy_, args[0]))
            return copy

        assert operation._schema.is_mutable, f"{operation} allocates, or waits for the device."
        self._device.enqueue(partial(operation, *args, **kwargs))
        outputs = [kwargs[argument.name] for argument in operation._schema.arguments if argument.is_out]
        if len(outputs) > 1:
            return tuple(outputs)
        return outputs[0] if outputs else args[0]
