"""How ranks and stages join, drain and fail under `specfleet serve`. `make bench-parallel` times the failures."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from serving import SPECFLEET, Server, fetch, until
from specfleet_api.pod import Exit
from specfleet_api.settings import EngineSettings
from specfleet_runtime.server.options import StagePlacement
from specfleet_runtime.server.processes import rendezvous

FLAGS = ("--kv-cache-size", "4Mi", "--drain-timeout", 600)  # a slow machine must not cut a drain short
BODY = {"prompt": "a", "max_tokens": 50, "ignore_eos": True}
HANG_ON_SIGNAL = "import signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: time.sleep(600))\n"


@pytest.fixture
def start(tmp_path_factory, tiny):
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            Server(tmp_path_factory.mktemp("server"), tiny, *FLAGS, *flags, **options)
        )


def start_first_stage(start):
    """Also returns the flags with which a second stage joins it."""
    first = start("--pipeline-parallel", 2, "--stage", 0, "--group-port", 0)
    port = first.wait_for_log(r"other stages on 127.0.0.1:(\d+)\n")
    return first, ("--pipeline-parallel", 2, "--stage", 1, "--leader", "127.0.0.1", "--group-port", port)


def start_two_stages(start):
    first, flags = start_first_stage(start)
    second = start(*flags)
    return first.ready(), second.ready()


def worker_pid(server):
    return int(server.wait_for_log(r"rank 1 as process (\d+)\n"))


def health(server):
    return [fetch(server.admin + path)[0] for path in ("/live", "/health")]


@contextmanager
def assert_children_exit(*servers):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    children = [child for server in servers for child in psutil.Process(server.process.pid).children()]
    assert len(children) >= 2
    yield
    until(lambda: not any(map(alive, children)))


def assert_failed(message, *servers):
    for server in servers:
        assert server.process.wait(120) == Exit.CRASHED
        assert message in server.termination_log.read_text()


def test_ranks_listen_on_loopback_and_a_stopped_one_fails_its_requests_and_the_group(start):
    server = start("--tensor-parallel", 2).ready()
    assert fetch(f"{server.url}/v1/completions", BODY)[0] == 200
    sockets = [s for pid in (server.engine_pid, worker_pid(server)) for s in psutil.Process(pid).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    with assert_children_exit(server):
        os.kill(worker_pid(server), signal.SIGSTOP)
        status, text = fetch(f"{server.url}/v1/completions", BODY)
        message = json.loads(text)["error"]["message"]
        assert status == 500 and message.startswith(("Rank 1 has not responded", "A rank hangs"))  # whichever is first
        assert_failed(message, server)


def test_stages_wait_for_a_peer_that_matches_and_all_end_when_an_idle_rank_is_killed(start):
    first, flags = start_first_stage(start)
    stranger = start(*flags, "--weights", "fp8")
    assert stranger.process.wait(120) == Exit.MISCONFIGURED
    assert stranger.termination_log.read_text() == "Stage 1 has 'fp8' for --weights, but stage 0 has 'checkpoint'."
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b'{"stage": [], "terms": 1}\n', b"[" * 100_000):
        with socket.create_connection(("127.0.0.1", int(flags[-1]))) as connection, suppress(ConnectionError):
            connection.sendall(junk)
    assert health(first) == [200, 503]
    second = start(*flags).ready()
    assert health(first.ready()) == health(second) == [200, 200] and "for HTTP" not in second.log
    assert fetch(f"{first.url}/v1/completions", BODY)[0] == 200
    with assert_children_exit(first, second):
        os.kill(worker_pid(second), signal.SIGKILL)
        assert_failed("Rank 1 was killed (SIGKILL", first, second)


def test_sigterm_to_a_later_stage_drains_the_whole_group(start):
    first, second = start_two_stages(start)
    with assert_children_exit(first, second), ThreadPoolExecutor() as pool:
        # A thousand steps, so that the signal falls among them.
        response = pool.submit(fetch, f"{first.url}/v1/completions", BODY | {"max_tokens": 500, "n": 4})
        until(lambda: first.stats().engine.running or response.done())
        second.process.terminate()
        assert json.loads(response.result()[1])["usage"]["completion_tokens"] == 500 * 4
        assert (first.process.wait(120), second.process.wait(120)) == (0, 0)
    assert "finishing requests" in first.log and "Traceback" not in first.log + second.log


@pytest.mark.slow
def test_no_rank_outlives_its_server(start):
    server = start("--tensor-parallel", 2, "--pipeline-parallel", 2).ready()
    with assert_children_exit(server):
        server.process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "The engine was killed"), (signal.SIGSTOP, "Rank 0 has not responded")]
)
def test_every_stage_ends_with_an_idle_first_rank(start, number, message):
    first, second = start_two_stages(start)
    with assert_children_exit(first, second):
        os.kill(first.engine_pid, number)
        assert_failed(message, first, second)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "has gone"), (signal.SIGSTOP, "has not responded")])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_ends_when_the_other_vanishes_or_freezes(start, stage, number, message):
    stages = start_two_stages(start)
    os.killpg(stages[stage].process.pid, number)
    assert_failed(f"Stage {stage} {message}", stages[1 - stage])


@pytest.mark.slow
def test_a_stopped_worker_of_a_later_stage_is_named_by_every_stage(start):
    first, second = start_two_stages(start)
    with assert_children_exit(first, second):
        os.kill(worker_pid(second), signal.SIGSTOP)
        assert_failed("Rank 1 has not responded for 6 seconds", first, second)


@pytest.mark.slow
def test_a_rank_that_hangs_with_a_live_heartbeat_is_noticed(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG_ON_SIGNAL)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    server = start("--tensor-parallel", 2, environment={"PYTHONPATH": path}).ready()
    with assert_children_exit(server):
        os.kill(worker_pid(server), signal.SIGUSR1)
        status, text = fetch(f"{server.url}/v1/completions", BODY)
        assert status == 500 and "A rank hangs" in text
        assert_failed("A rank hangs", server)


@pytest.mark.slow
def test_a_later_stage_that_cannot_load_ends_the_first_with_its_reason(start):
    first, flags = start_first_stage(start)
    second = start(*flags, "--kv-cache-size", "1Ki")
    for server in (first, second):
        assert server.process.wait(120) == Exit.MISCONFIGURED
        assert "The KV cache has 0.00 MiB" in server.termination_log.read_text()


async def test_a_later_stage_retries_a_name_that_does_not_resolve_and_may_leave_and_come_back(monkeypatch, caplog):
    settings = EngineSettings("model", revision="commit", pipeline_parallel=3)
    connect = asyncio.open_connection
    attempts = []

    async def logged(text):
        while text not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return caplog.text.split(text)[1].partition("\n")[0]

    async def resolve_late(host, port):
        attempts.append(host)
        if len(attempts) < 3:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return await connect("127.0.0.1", port)

    def call(stage):
        return asyncio.create_task(rendezvous.join_first_stage(settings, StagePlacement(stage, "first", "", port)))

    caplog.set_level("INFO")
    monkeypatch.setenv("SPECFLEET_GROUP_KEY", "a key of some length")
    monkeypatch.setattr(rendezvous, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(asyncio, "open_connection", resolve_late)
    listener = rendezvous.StageListener(settings, StagePlacement(0, "", "127.0.0.1", 0))
    waiting = asyncio.create_task(listener.wait_for_stages())
    port = int(await logged("other stages on 127.0.0.1:"))
    leaving = call(1)
    await logged("Stage 1 has joined")
    leaving.cancel()
    await logged("Stage 1 has left")

    joined = await asyncio.gather(call(1), call(2))
    stages = await waiting
    assert [(list(connections.channels), pinned.revision) for connections, pinned in joined] == [
        ([1], "commit"),
        ([2], "commit"),
    ]
    assert {stage: list(connections.channels) for stage, connections in stages.items()} == {1: [1], 2: [2]}
    assert caplog.text.count("Name or service not known") == 1

    all_connections = [*stages.values(), *(connections for connections, _ in joined)]
    await asyncio.gather(*(connections.close() for connections in all_connections))


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--tensor-parallel 100", Exit.MISCONFIGURED, "2 attention heads cannot be shared among 100"),
        ("--pipeline-parallel 2 --stage 2", 2, "must be under"),
        ("--pipeline-parallel 2 --stage 1", 2, "needs --leader"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_rank_starts(tiny, flags, code, message):
    command = [SPECFLEET, "serve", tiny, "--port", "0", "--grpc-port", "0", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}, check=False)
    assert result.returncode == code and message in result.stderr and "as process" not in result.stderr
