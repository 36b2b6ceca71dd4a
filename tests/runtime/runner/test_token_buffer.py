from unittest import mock

import torch

from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.runner.token_buffer import INITIAL_CAPACITY, DeviceTokenBuffer, resolve_on_host


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_placeholder_ids_resolve_alike_on_the_device_and_on_the_host():
    buffer = DeviceTokenBuffer(torch.device("cpu"))
    first = buffer.append(int32(17, 42))
    tokens = [5, ~first, ~(first + 1)]

    on_device = int32(*tokens)
    buffer.resolve_on_device(on_device)
    assert on_device.tolist() == [5, 17, 42]
    assert resolve_on_host(tokens, buffer.read()) == [5, 17, 42]


def test_a_graph_that_holds_the_entries_address_is_not_replayed_once_they_have_moved():
    buffer = DeviceTokenBuffer(torch.device("cpu"))
    tokens = int32(5, ~buffer.append(int32(17)))
    kernels = CpuKernels(1)
    graphs = []

    def capture(launch):
        graphs.append(mock.Mock(wraps=CpuKernels.capture(kernels, launch)))
        return graphs[-1]

    with mock.patch.object(kernels, "capture", capture):
        resolve = buffer.capture_resolving(kernels, tokens, then=lambda: tokens.add_(1))
    resolve()
    assert tokens.tolist() == [6, 18]

    tokens[0] = ~(buffer.append(torch.full((INITIAL_CAPACITY,), 42, dtype=torch.int32)) + INITIAL_CAPACITY - 1)
    resolve()
    assert tokens.tolist() == [43, 19]
    assert [graph.call_count for graph in graphs] == [1]


def test_an_async_read_keeps_its_entries_while_the_next_step_reuses_their_indices():
    buffer = DeviceTokenBuffer(torch.device("cpu"))
    buffer.append(int32(1, 2))
    buffer.start_async_read()
    assert buffer.append(int32(3)) == 0
    assert buffer.read() == [1, 2]
    assert buffer.read() == [3]
