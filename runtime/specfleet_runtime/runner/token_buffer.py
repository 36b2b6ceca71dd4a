"""Keeps the tokens that a step samples on the device, so that the host waits for the device only once in a step.

A GPU runs its work some time after the host has queued it. To look at a sampled token, the host has to wait for the
queue to drain, and the GPU then idles until the host has queued more. A step samples many times: once for each level
of a draft tree, and once for the target model. But the host seldom needs a token's value. To build the next forward
pass, it is enough to know where the token will be.

So each result is appended to one int32 array on the device, and the host refers to entry `i` of that array by the
*placeholder id* `~i`, which is `-i - 1`. Real token ids are never negative, so both kinds can be mixed in a batch or a
draft tree. Before a forward pass, `resolve_on_device` replaces the placeholders without involving the host.

    draft_runner.launch(batch)                          # will sample 17 and 42
    first = buffer.append(draft_runner.sampled_tokens)  # 0; entries 0 and 1 will hold them
    tokens = [5, ~first, ~(first + 1)]                  # [5, -1, -2]: a known token and two draft tokens
    ...                                                 # the target model is launched on these, and sees [5, 17, 42]
    entries = buffer.read()                             # the step's one wait: [17, 42, ...]
    resolve_on_host(tokens, entries)                    # [5, 17, 42]

An entry lives for one step. It is made by `append`, may be named by placeholders for the rest of the step, and reaches
the host in the `read` that ends the step. The next step uses the same indices again, so whoever keeps a placeholder
for longer must keep that step's entries with it. The step's other results, its accepted paths and the bits of its
log-probabilities, travel in the buffer too, and so need no wait of their own. A step that overlaps the one before
starts by appending that one's tokens again, as entries of its own.

`async_output` tells drafters whether to use placeholders. It is true on a GPU. On a CPU the work is done by the time a
launch returns, so looking costs nothing, and a drafter that sees its tokens can shape its tree by them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfleet_kernels.interface import Kernels

# This holds the log-probabilities of the largest batch. Only a great many probes could make the buffer grow.
INITIAL_CAPACITY = 1 << 18


def resolve_on_host(tokens: list[int], entries: list[int]) -> list[int]:
    """Replaces placeholder ids, given the entries that `read` or `peek` returned."""
    return [entries[~token] if token < 0 else token for token in tokens]


class _AsyncRead(NamedTuple):
    host_entries: Tensor
    copied: Any  # the device's event, which fires once `host_entries` is filled


class DeviceTokenBuffer:
    def __init__(self, device: torch.device) -> None:
        self.async_output = device.type != "cpu"
        self.last_entries: list[int] = []  # of the step that was read last
        self._entries = torch.zeros(INITIAL_CAPACITY, dtype=torch.int32, device=device)
        self._num_entries = 0
        self._scratch = torch.zeros(2, INITIAL_CAPACITY, dtype=torch.int32, device=device)
        self._is_placeholder = torch.zeros(INITIAL_CAPACITY, dtype=torch.bool, device=device)
        self._async_read: _AsyncRead | None = None

    def append(self, values: Tensor) -> int:
        """Queues a copy of the int32 values, flattened. Returns the index of the first one's entry."""
        start = self._num_entries
        end = start + values.numel()
        if end > len(self._entries):
            self._entries = torch.cat([self._entries, self._entries.new_zeros(end)])
        self._entries[start:end].view(values.shape).copy_(values)
        self._num_entries = end
        return start

    def resolve_on_device(self, tokens: Tensor) -> None:
        """Replaces placeholder ids in place. Nothing is allocated."""
        indices, values = self._scratch[:, : len(tokens)]
        torch.bitwise_not(tokens, out=indices).clamp_min_(0)
        torch.index_select(self._entries, 0, indices, out=values)
        is_placeholder = torch.lt(tokens, 0, out=self._is_placeholder[: len(tokens)])
        torch.where(is_placeholder, values, tokens, out=tokens)

    def capture_resolving(
        self, kernels: Kernels, tokens: Tensor, then: Callable[[], object] | None = None
    ) -> Callable[[], None]:
        """A graph that resolves `tokens`, and goes on with the torch operations in `then`. Capturing may run it."""

        def resolve() -> None:
            self.resolve_on_device(tokens)
            if then:
                then()

        captured_entries = self._entries
        graph = kernels.capture(partial(kernels.run_torch_op, resolve))
        # A graph holds the address of the entries, so it is of no use once the buffer has grown.
        return lambda: graph() if self._entries is captured_entries else resolve()

    def peek(self) -> list[int]:
        """Waits for the device, and returns this step's entries so far."""
        # At least one entry is copied, since an empty copy would not wait.
        entries = self._entries[: max(self._num_entries, 1)].tolist()
        return entries[: self._num_entries]

    def start_async_read(self) -> None:
        """Ends the step without waiting for it, so that the next one can be queued behind it.

        The next `read` returns this step's entries, and waits only for the work that was queued before this call.
        """
        host_entries = self._entries[: self._num_entries].to("cpu", non_blocking=True, copy=True)
        copied = torch.get_device_module(self._entries.device).Event()
        copied.record()
        self._async_read = _AsyncRead(host_entries, copied)
        self._num_entries = 0

    def read(self) -> list[int]:
        """Waits for the oldest step that has not been read, and returns its entries."""
        if self._async_read:
            self._async_read.copied.synchronize()
            self.last_entries = self._async_read.host_entries.tolist()
            self._async_read = None
        else:
            self.last_entries = self.peek()
            self._num_entries = 0
        return self.last_entries
