"""Streams of real servers outlive them, behind a real gateway. `proxy/test_resumption.py` has the rarer cases."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest

import tiny_model
from gateway_bench.link import Link
from gateways import BreakingLink, RoutesFileGateway, revision
from serving import Server, until
from specfleet_api.routes import Backend
from specfleet_protocol.resume.wire import NONCE_HEADER
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

LONG = {"model": "tiny", "prompt": "Once", "max_tokens": 900, "temperature": 1, "seed": 7, "frequency_penalty": 0.1}
ADDRESS = "ada.lovelace@example.org"
LETTER = f"To {ADDRESS}, " * 8

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = tiny_model.write(tmp_path_factory.mktemp("fleet") / "model", max_position_embeddings=2048)
    flags = "--served-model-name", "tiny", "--kv-cache-size", "8Mi"
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path_factory.mktemp("pod"), model, *flags)) for _ in range(3)]
        folder = tmp_path_factory.mktemp("gateway")
        gateway = stack.enter_context(
            RoutesFileGateway(folder, "--no-names", redact="personal-data", resume_timeout="120s")
        )
        survivor, killed, terminated = (server.ready() for server in servers)
        yield SimpleNamespace(gateway=gateway, survivor=survivor, killed=killed, terminated=terminated)


def backend(server):
    return Backend(url=server.url, admin_port=int(server.admin.rpartition(":")[2]))


def openai_client(server):
    transport = openai.DefaultHttpxClient(trust_env=False, timeout=120)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=transport, max_retries=0)


def over_http(server, on_text=lambda: None, stream=True):
    with openai_client(server) as client:
        response = client.completions.create(**LONG, stream=stream, extra_body={"ignore_eos": True})
        text = ""
        for chunk in response if stream else [response]:
            text += chunk.choices[0].text
            on_text()
        return text


def over_grpc(server, on_text):
    with grpc.insecure_channel(server.grpc) as channel:
        text = ""
        for reply in InferenceStub(channel).Generate(GenerateRequest(**LONG, ignore_eos=True), timeout=120):
            text += reply.text
            on_text()
        assert reply.usage.completion_tokens == LONG["max_tokens"]
        return text


@pytest.fixture(scope="module")
def undisturbed(fleet):
    return over_http(fleet.survivor)


def answers_despite(gateway, victim, survivor, stop, strike):
    """Begins three answers on the victim, stops it in their midst, and strikes once the survivor is in the routes."""
    alone = revision(backend(victim))
    gateway.set_routes(alone)
    begun = [threading.Event(), threading.Event()]
    with ThreadPoolExecutor() as threads:
        answers = [threads.submit(over_http, gateway, stream=False)]
        until(lambda: gateway.metric("requests_active", route=alone.name))
        answers += [
            threads.submit(ask, gateway, event.set) for ask, event in zip((over_http, over_grpc), begun, strict=True)
        ]
        assert all(event.wait(120) for event in begun)
        stop()
        both = alone.model_copy(update={"backends": (backend(victim), backend(survivor))})
        gateway.set_routes(both, up=False)
        until(lambda: f"{survivor.url} of {both.name} is up" in gateway.log)
        strike()
        return both.name, [answer.result(120) for answer in answers]


@pytest.mark.parametrize("frozen", ["pod", "engine"])
def test_answers_leave_a_frozen_pod(fleet, undisturbed, tmp_path, frozen):
    victim = fleet.killed
    with RoutesFileGateway(tmp_path, dead_after="1s", resume_timeout="120s") as gateway, ExitStack() as thaw:
        thaw.callback(victim.signal, signal.SIGCONT)

        def freeze():
            if frozen == "pod":
                victim.signal(signal.SIGSTOP)
            else:
                thaw.enter_context(victim.engine_hung())

        name, answers = answers_despite(gateway, victim, fleet.survivor, freeze, strike=lambda: None)
        assert answers == [undisturbed] * 3
        assert gateway.metric("streams_resumed_total", route=name, reason="silent") == 2
    until(victim.idle)  # It has seen its requests cancelled.


def test_answers_outlive_a_killed_pod(fleet, undisturbed):
    def kill():
        fleet.killed.signal(signal.SIGKILL)

    # For a while there is no pod at all.
    name, answers = answers_despite(fleet.gateway, fleet.killed, fleet.survivor, kill, strike=lambda: None)
    assert answers == [undisturbed] * 3
    assert fleet.gateway.metric("streams_resumed_total", route=name, reason="broken") == 2
    assert fleet.gateway.metric("retries_total", route=name, reason="broken") >= 1
    until(lambda: fleet.gateway.log.count('"resumes":1') == 2)


def test_a_pod_that_is_told_to_stop_hands_its_streams_over(fleet, undisturbed):
    victim = fleet.terminated

    def terminate():
        victim.process.terminate()
        victim.signal(signal.SIGCONT)

    name, answers = answers_despite(
        fleet.gateway, victim, fleet.survivor, lambda: victim.signal(signal.SIGSTOP), terminate
    )
    assert answers == [undisturbed] * 3
    assert fleet.gateway.metric("streams_resumed_total", route=name, reason="leaving") == 2
    assert victim.process.wait(120) == 0


@pytest.fixture
def link(fleet, start):
    link = start(BreakingLink(fleet.survivor.url))
    admin_port = backend(fleet.survivor).admin_port
    link.route = fleet.gateway.set_routes(revision(Backend(url=link.url, admin_port=admin_port)))
    yield link
    fleet.gateway.set_routes()


def test_placeholders_are_restored_across_several_cuts(fleet, link):
    """The model has a token for each character, and most of its answer is placeholders."""
    link.allowance = 2500
    link.num_breaks_left = 4
    options = {"messages": [{"role": "user", "content": LETTER}], "n": 2, "model": "tiny"}
    with (
        openai_client(fleet.gateway) as client,
        client.chat.completions.stream(**options, extra_body={"structured_outputs": {"choice": [LETTER]}}) as stream,
    ):
        assert [choice.message.content for choice in stream.get_final_completion().choices] == [LETTER] * 2
    assert link.num_breaks_left == 0
    assert fleet.gateway.metric("streams_resumed_total", route=link.route) == 4


def test_an_unseeded_answer_goes_on_as_it_would_have_and_the_next_one_differs(fleet, link):
    def ask(server, **headers):
        with openai_client(server) as client:
            request = {"model": "tiny", "input": "Once", "max_output_tokens": 60, "temperature": 1}
            with client.responses.stream(**request, extra_headers=headers, extra_body={"ignore_eos": True}) as stream:
                events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return events[-1].response

    link.allowance = 4000
    link.num_breaks_left = 1
    resumed = ask(fleet.gateway)
    assert fleet.gateway.metric("streams_resumed_total", route=link.route) == 1
    direct = ask(fleet.survivor, **{NONCE_HEADER: link.nonce})
    assert (resumed.id, resumed.output_text) == (direct.id, direct.output_text)
    assert ask(fleet.gateway).output_text != resumed.output_text


def test_anthropics_client_gets_one_whole_message(fleet, link):
    link.allowance = 3000
    link.num_breaks_left = 1
    request = {"model": "tiny", "max_tokens": 60, "messages": [{"role": "user", "content": "Once"}]}
    request["extra_body"] = {"temperature": 0, "ignore_eos": True}
    with anthropic.Anthropic(base_url=fleet.gateway.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(**request) as stream:
            resumed = stream.get_final_message()
        assert fleet.gateway.metric("streams_resumed_total", route=link.route) == 1
        assert resumed.content[0].text == client.messages.create(**request).content[0].text


def test_a_grpc_stream_that_no_pod_can_continue_ends_unavailable(fleet, gateway, start):
    link = start(Link(fleet.survivor.grpc))
    pod = revision(Backend(url=fleet.survivor.url, grpc_port=link.port))
    gateway.set_routes(pod)
    with pytest.raises(grpc.RpcError) as failure:
        over_grpc(gateway, on_text=link.cut)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "broke off" in failure.value.details()
    assert gateway.metric("streams_broken_total", route=pod.name) == 1
