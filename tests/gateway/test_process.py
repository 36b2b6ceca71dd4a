"""The command: its flags, its certificates, its end."""

import asyncio
import os
import signal
import socket
import ssl
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from typer.testing import CliRunner

from certificates import issue, mount
from gateways import CHAT, FakeUpstream, Gateway, RoutesFileGateway, chat, revision, streamed_text
from serving import fetch, until
from specfleet_api.routes import Routes
from specfleet_cli.main import app
from specfleet_gateway.envoy.config import CLUSTER_HEADER, upstream_clusters
from specfleet_gateway.envoy.process import EnvoyProcess, ListenPort, create_private_folder
from specfleet_gateway.lifecycle import SYNC_INTERVAL_SECONDS
from specfleet_gateway.limits import GatewayLimits
from specfleet_gateway.routing.upstream import Upstream

URL = "http://127.0.0.1:1"  # never reached: each of these commands is refused first


def envoy_of(gateway):
    [envoy] = [child for child in psutil.Process(gateway.process.pid).children() if child.name() == "envoy"]
    return envoy


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--backend {URL}", "--redact"),
        ("--redact none", "--backend"),
        ("--redact none --backend 127.0.0.1:8000", "not a URL"),
        (f"--redact none --backend {URL}000000", "out of range"),
        (f"--redact none --backend {URL},grpc-port=x", "grpc-port"),
        (f"--redact none --backend {URL} --fallback {URL},key=sk-secret", "key-variable"),
        (f"--redact none --backend {URL} --fallback https://me:sk-secret@localhost", "password"),
        (f"--redact none --backend {URL} --latency-limit 0s", "1ms"),
        (f"--redact none --backend {URL} --routes {os.devnull}", "takes the place"),
    ],
)
def test_a_bad_flag_is_named_and_a_secret_is_not_repeated(flags, words):
    result = CliRunner().invoke(app, ["gateway", *flags.split()], env={"COLUMNS": "300", "NO_COLOR": "1"})
    assert result.exit_code == 2, result.output
    assert words in result.output, result.output
    assert "sk-secret" not in result.output, result.output


def test_a_port_in_use_or_a_missing_key_stops_it_with_a_termination_message(tmp_path, pod):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in (
            (["--port", taken.getsockname()[1]], "Address already in use; change --port"),
            (["--fallback", f"{pod.url},key-variable=NO_SUCH_VARIABLE"], "must be set"),
        ):
            with Gateway("--backend", pod.url, "--termination-log", tmp_path / "last", *flags) as gateway:
                assert gateway.process.wait(120) == 78
                assert words in (tmp_path / "last").read_text()


def test_sigterm_lets_a_stream_finish_and_stops_envoy(pod):
    with Gateway("--backend", pod.url) as gateway:
        envoy = envoy_of(gateway.ready())
        pod.pause_before = "second token"
        assert gateway.address("HTTP").startswith("127.0.0.1:")
        with gateway.open_request(chat(stream=True)) as connection:
            response = connection.getresponse()
            os.killpg(gateway.process.pid, signal.SIGTERM)
            until(lambda: fetch(f"{gateway.admin}/health")[0] == 503)
            until(lambda: not any(one.status == psutil.CONN_LISTEN for one in envoy.net_connections("tcp")))
            pod.pause_before = None
            assert streamed_text(response.read().decode()) == "Hello"
        assert gateway.process.wait(120) == 0
        assert not envoy.is_running()


@pytest.mark.parametrize("victim", ["router", "envoy"])
def test_the_router_and_envoy_exit_together(pod, victim, tmp_path_factory):
    with Gateway("--backend", pod.url, environment={"TMPDIR": str(tmp_path_factory.mktemp("t"))}) as gateway:
        envoy = envoy_of(gateway.ready())
        (envoy if victim == "envoy" else gateway.process).kill()
        assert gateway.process.wait(120) == (1 if victim == "envoy" else -signal.SIGKILL)
        with suppress(psutil.NoSuchProcess):  # it may be reaped at any moment, or never
            until(lambda: envoy.status() == psutil.STATUS_ZOMBIE)


async def test_with_no_router_envoy_passes_nothing_on(pod, start, monkeypatch):
    # Python code between fork and exec can hang or crash among the threads that gRPC has left in this process.
    monkeypatch.setattr("specfleet_gateway.envoy.process._die_with_parent_hook", lambda: None)
    folder = Path(start(create_private_folder()))
    upstream = Upstream("stable", revision(pod).backends[0])
    envoy = EnvoyProcess(folder)
    try:
        envoy.write_config("clusters", None, lambda: upstream_clusters([upstream], folder, 60))
        envoy.start(
            "127.0.0.1", [ListenPort("HTTP", "--port", 0)], use_tls=False, limits=GatewayLimits.for_this_process(2**28)
        )
        connection = HTTPConnection("127.0.0.1", *await asyncio.wait_for(envoy.wait_until_listening(), 120))
        connection.request("POST", CHAT, '{"prompt": "a"}', {CLUSTER_HEADER: upstream.cluster_name(is_grpc=False)})
        assert connection.getresponse().status == 503
        assert pod.requests == []
        connection.close()
    finally:
        await envoy.close()


def test_an_upstream_must_show_the_right_certificate(tmp_path, start):
    own = issue(tmp_path / "own", "DNS:localhost")
    other = issue(tmp_path / "other", "DNS:localhost")
    named, by_address, stranger = (
        start(FakeUpstream(tls=tls, host=host))
        for tls, host in ((own, "localhost"), (own, "127.0.0.1"), (other, "localhost"))
    )
    gateway = start(RoutesFileGateway(tmp_path, "--ca-file", own / "tls.crt"))
    secret = tmp_path / "secret"
    mount(secret, own)
    pinned = {"certificate": str(secret / "tls.crt")}
    for wrong in (revision(by_address), revision(stranger), revision(stranger, **pinned)):
        gateway.set_routes(wrong, up=False)
        until(lambda wrong=wrong: f"of {wrong.name} cannot be trusted" in gateway.log)
        assert gateway.ask().status == 503
    assert by_address.requests == stranger.requests == []
    mount(secret, other)
    until(lambda: gateway.ask().route == wrong.name)
    for right in (revision(by_address, **pinned), revision(named)):
        gateway.set_routes(right, up=False)
        until(lambda right=right: gateway.ask().route == right.name)


def test_a_new_gateway_is_not_ready_until_its_pods_have_its_renewed_certificate(tmp_path, start):
    old, new = issue(tmp_path / "old"), issue(tmp_path / "new")
    pinned = {"certificate": str(new / "tls.crt")}
    gateway = start(RoutesFileGateway(tmp_path))
    gateway.write(Routes(revisions=[revision(start(FakeUpstream(tls=old)), **pinned)]).model_dump_json())
    until(lambda: "cannot be trusted" in gateway.log)
    assert gateway.ask().status == 503
    for _ in range(10):
        assert fetch(f"{gateway.admin}/health")[0] == 503
        time.sleep(SYNC_INTERVAL_SECONDS)
    gateway.set_routes(revision(start(FakeUpstream(tls=new)), **pinned))
    assert fetch(f"{gateway.admin}/health")[0] == 200


def test_it_listens_on_both_families_and_reaches_a_pod_over_ipv6(start):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")
    pod = start(FakeUpstream(host="[::1]"))
    gateway = start(Gateway("--backend", pod.url, "--host", "::")).ready()
    for host in ("[::1]", "127.0.0.1"):
        public, admin = (f"http://{host}:{urlsplit(url).port}" for url in (gateway.url, gateway.admin))
        assert streamed_text(fetch(public + CHAT, chat(stream=True))[1]) == "Hello"
        assert fetch(f"{admin}/health")[0] == 200
    assert f"http://{pod.requests[0].headers['host']}" == pod.url


def test_new_connections_get_a_renewed_certificate(tmp_path, pod):
    first = issue(tmp_path / "first")
    second = issue(tmp_path / "second")
    secret = tmp_path / "secret"
    mount(secret, first)
    with Gateway("--backend", pod.url, "--tls-cert", secret / "tls.crt", "--tls-key", secret / "tls.key") as gateway:
        host, port = gateway.ready().address("HTTP").split(":")
        assert ssl.get_server_certificate((host, port)) == (first / "tls.crt").read_text()
        mount(secret, second)
        until(lambda: ssl.get_server_certificate((host, port)) == (second / "tls.crt").read_text())
