"""Two real servers and a real pool. Nothing waits for the pool here, so requests repeat until it has been in time."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from safetensors.torch import load_file

import tiny_model
from pooling import Pool
from serving import Server, fetch, until

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def slower_twin(model, folder):
    """The same function with 50 MB of zeros to read, since a pool must be much quicker than its target."""

    def copy(twin):
        weights = load_file(model / "model.safetensors")
        for name, tensor in twin.named_parameters():
            tensor.zero_()[tuple(map(slice, weights[name].shape))] = weights[name]

    return tiny_model.write(folder, edit=copy, intermediate_size=1 << 16)


def answer(server, tokens=48):
    body = {"prompt": "Once", "max_tokens": tokens, "temperature": 1.5, "seed": 1, "ignore_eos": True}
    status, text = fetch(f"{server.url}/v1/completions", body)
    assert status == 200, text
    return json.loads(text)["choices"][0]["text"]


def test_two_servers_start_without_their_pool_share_it_and_outlive_it(model, tmp_path_factory):
    twin = slower_twin(model, tmp_path_factory.mktemp("twin"))
    with ExitStack() as stack, socket.socket() as reserved, ThreadPoolExecutor() as threads:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the pool can bind it too, and nobody else will
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        flags = ["--draft-pool", f"127.0.0.1:{port}", "--force-k", "--k", 2, "--kv-cache-size", "8Mi"]
        servers = [
            stack.enter_context(Server(tmp_path_factory.mktemp("server"), twin, *flags, environment=ONE_THREAD))
            for _ in range(2)
        ]
        first = servers[0].ready()
        first.set_k(0)
        plain, long = answer(first), answer(first, 300)
        first.set_k(2)
        assert first.metric("specfleet_pool_connected") == 0 and "out of reach" in first.log

        pool = stack.enter_context(Pool(model, port=port)).ready()

        def helped(server):
            assert answer(server) == plain
            return server.metric("specfleet_pool_drafts_right_total") and any(server.stats().engine.accepted_by_depth)

        for server in servers:
            until(lambda server=server: server.ready().metric("specfleet_pool_connected") == 1, 120)
        until(lambda: all(list(threads.map(helped, servers))), 300)
        assert pool.metric("specfleet_pool_targets") == 2 and "is in reach" in first.log
        assert 0 < first.stats().engine.pool.in_time <= first.stats().engine.pool.asked

        pending = threads.submit(answer, first, 300)
        until(lambda: first.stats().engine.running or pending.done())
        pool.signal(signal.SIGKILL)
        assert pending.result() == long
        for server in servers:
            until(lambda server=server: server.metric("specfleet_pool_connected") == 0, 120)  # though it is idle
            server.process.terminate()
        assert all(server.process.wait(120) == 0 and "Traceback" not in server.log for server in servers)
