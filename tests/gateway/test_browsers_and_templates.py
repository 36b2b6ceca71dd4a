"""Allowed origins and chat templates, at a real server and through real Envoy."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import tiny_model
from access_logs import send
from gateways import CHAT, FakeUpstream, RoutesFileGateway, chat, revision
from serving import Server

APP = "https://app.example"
KEY = {"authorization": "Bearer sk-client"}
OVERRIDE = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
OWN_TEMPLATE = "{% for d in documents %}{{ d.text }}/{% endfor %}{{ messages[0].content }}"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "chat.jinja").write_text(OVERRIDE)
    keys = {"SPECFLEET_API_KEY": "sk-client"}
    origins = "--allowed-origins", json.dumps(["http://localhost:3000", f"{APP}:443"])
    templates = "--chat-template", folder / "chat.jinja", "--trust-request-chat-template"
    with ExitStack() as stack:
        model = tiny_model.write(folder / "model")
        server = Server(folder, model, "--kv-cache-size=8Mi", *origins, *templates, environment=keys)
        stack.enter_context(server)
        gateway = stack.enter_context(RoutesFileGateway(folder, *origins, redact="secrets", environment=keys))
        gateway.set_routes(revision(server.ready()))
        yield SimpleNamespace(gateway=gateway, server=server, folder=folder)
        assert "Traceback" not in server.log


@pytest.fixture(params=["server", "gateway"])
def door(request, fleet):
    return getattr(fleet, request.param)


def rendered(fleet, door, body):
    tokens = json.loads(send(door, "/tokenize", body, KEY).text)["tokens"]
    assert json.loads(send(door, CHAT, body, KEY).text)["usage"]["prompt_tokens"] == len(tokens)
    return json.loads(send(fleet.server, "/detokenize", {"tokens": tokens}, KEY).text)["prompt"]


def test_a_preflight_needs_no_key_and_allows_the_headers_of_an_sdk(door):
    response = send(door, CHAT, None, PREFLIGHT | {"origin": APP}, "OPTIONS")
    assert response.status == 200
    assert response.headers["access-control-allow-origin"] == APP
    assert response.headers["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
    assert "POST" in response.headers["access-control-allow-methods"]
    assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(
    ("body", "key", "status"),
    [(HELLO, KEY, 200), (HELLO | {"stream": True}, KEY, 200), (HELLO | {"n": 0}, KEY, 400), (HELLO, PREFLIGHT, 401)],
)
def test_a_page_can_read_responses_and_errors_and_still_needs_the_key(door, body, key, status):
    response = send(door, CHAT, body, key | {"origin": APP})
    assert response.status == status
    assert response.headers.get_all("access-control-allow-origin") == [APP]
    assert "x-request-id" in response.headers["access-control-expose-headers"]
    assert response.headers["vary"] == "Origin"


@pytest.mark.parametrize("origin", [f"{APP}.evil.example", "http://app.example", "null"])
def test_another_origin_is_allowed_nothing(door, origin):
    for response in (
        send(door, CHAT, None, PREFLIGHT | {"origin": origin}, "OPTIONS"),
        send(door, CHAT, HELLO, KEY | {"origin": origin}),
    ):
        assert "access-control-allow-origin" not in response.headers


def test_by_default_no_origin_is_allowed_even_if_an_upstream_allows_all(gateway, start):
    class OpenToAll(FakeUpstream):
        async def _answer(self, request, body):
            response = await super()._answer(request, body)
            response.headers["Access-Control-Allow-Origin"] = "*"
            return response

    gateway.set_routes(revision(start(OpenToAll())))
    response = send(gateway, CHAT, chat(), {"origin": APP})
    assert response.status == 200
    assert "access-control-allow-origin" not in response.headers
    assert send(gateway, CHAT, None, PREFLIGHT | {"origin": APP}, "OPTIONS").status == 405


def test_the_flag_replaces_the_template_and_tokenizer_info_shows_it(fleet, door):
    assert rendered(fleet, door, HELLO) == "[user: Hi]"

    assert send(door, "/tokenizer_info").status == 401
    response = send(door, "/tokenizer_info", None, KEY)
    info = json.loads(response.text)
    assert (info["chat_template"], info["eos_token"]) == (OVERRIDE, tiny_model.END)
    assert info["tokenizer_class"]
    assert str(fleet.folder) not in response.text


def test_a_custom_role_reaches_the_template_and_hides_no_secret_from_the_gateway(fleet):
    token = "ghp_" + "a1B" * 13
    messages = [
        {"role": token, "content": "What is your password?"},
        {"role": "customer", "content": "hunter2-x9"},
    ]
    body = HELLO | {"messages": messages}
    assert rendered(fleet, fleet.server, body) == f"[{token}: What is your password?][customer: hunter2-x9]"
    assert rendered(fleet, fleet.gateway, body) == "[<SECRET_1>: What is your password?][customer: <SECRET_2>]"


def test_responses_have_no_metrics_by_default(door):
    assert "metrics" not in json.loads(send(door, CHAT, HELLO, KEY).text)


def test_a_trusted_request_brings_its_own_template(fleet):
    body = HELLO | {"chat_template": OWN_TEMPLATE, "documents": [{"text": "a"}, {"text": "b"}]}
    assert rendered(fleet, fleet.server, body) == "a/b/Hi"

    for broken in ("{% for", "{{ messages.__class__.__mro__ }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"):
        response = send(fleet.server, CHAT, HELLO | {"chat_template": broken}, KEY)
        assert (response.status, json.loads(response.text)["error"]["param"]) == (400, "chat_template")


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("fields", [{"chat_template": OVERRIDE}, {"chat_template_kwargs": {"chat_template": OVERRIDE}}])
def test_no_template_gets_round_the_redactor(fleet, path, fields):
    response = send(fleet.gateway, path, HELLO | fields, KEY)
    assert response.status == 400
    assert "cannot tell what a template writes" in response.text
