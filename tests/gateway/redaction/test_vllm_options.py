"""No value gets round the redactor in vLLM's options, and a real server's answers to them are restored."""

import json
import re

import grpc
import pytest

from gateways import RoutesFileGateway, revision
from redacting import CHAT, redact, user
from serving import Server, fetch
from specfleet_api.routes import Backend
from specfleet_protocol.errors import RequestError
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

ADDRESS = "ann@corp.io"
CARD = "4111 1111 1111 1111"
PHONE = "+1 (415) 555-2671"
ASKED = {"messages": [user(f"Greet {ADDRESS}")]}


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    "options",
    [
        {"bad_words": [ADDRESS, CARD]},
        {"structured_outputs": {"grammar": f'root ::= "{ADDRESS}" | "{CARD}" | "ann\\u0040corp.io"'}},
        {"structured_outputs": {"grammar": f"start: /{re.escape(ADDRESS)}/ | /{re.escape(CARD)}/"}},
        {"structured_outputs": {"regex": re.escape(PHONE)}},
        {"truncation_side": ADDRESS, "priority": ADDRESS, "prompt_logprobs": [CARD]},
        {name: [1, 4111111111111111] for name in ("allowed_token_ids", "logprob_token_ids", "stop_token_ids")},
    ],
)
async def test_a_value_in_an_option_is_replaced(redactor, path, options):
    redacted = await redact(redactor, options, path)
    assert redacted.found and not re.search(rb"corp|1111|2671", redacted.body)


async def test_a_whole_vocabulary_of_allowed_tokens_passes_as_it_is(redactor):
    request = ASKED | {"allowed_token_ids": list(range(2**18))}
    assert (await redact(redactor, request)).request["allowed_token_ids"] == request["allowed_token_ids"]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"structured_outputs": {"grammar": "start: <[64]> <[77]>"}}, "structured_outputs.grammar"),
        ({"kv_transfer_params": {"prompt_token_ids": [64, 77]}}, "kv_transfer_params"),
    ],
)
async def test_a_text_that_is_spelt_in_token_ids_is_refused(redactor, options, param):
    with pytest.raises(RequestError) as refusal:
        await redact(redactor, ASKED | options)
    assert (refusal.value.code, refusal.value.param) == ("cannot_redact", param)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, tiny):
    with (
        Server(tmp_path_factory.mktemp("server"), tiny, "--kv-cache-size", "8Mi") as server,
        RoutesFileGateway(
            tmp_path_factory.mktemp("gateway"), "--no-names", "--grpc-port", 0, redact="personal-data"
        ) as gateway,
    ):
        server.ready()
        gateway.set_routes(revision(Backend(url=server.url, grpc_port=int(server.grpc.rpartition(":")[2]))))
        yield gateway


def chat(gateway, **fields):
    status, reply = fetch(f"http://{gateway.address('HTTP')}{CHAT}", ASKED | {"max_tokens": 40} | fields)
    assert status == 200, reply
    return reply


def dictating(text):
    return {"structured_outputs": {"grammar": f'root ::= "{text}"'}}


def spelt(token_ids):
    """The tiny model's first tokens are the printable characters of ASCII."""
    return "".join(chr(token_id + ord("!")) for token_id in token_ids if token_id < 94)


def test_an_echo_and_a_grammars_text_are_restored_and_token_ids_are_what_the_model_saw(gateway):
    messages = [user("The password is hunter22"), {"role": "assistant", "content": f"hunter22:{ADDRESS}:"}]
    request = {"messages": messages, "echo": True, "continue_final_message": True, **dictating(f"To:{ADDRESS}")}
    request |= {"return_token_ids": True, "return_prompt_text": True}
    expected = f"<SECRET_1>:{ADDRESS}:To:{ADDRESS}"

    response = json.loads(chat(gateway, **request, prompt_logprobs=0))
    [choice] = response["choices"]
    assert (choice["message"]["content"], spelt(choice["token_ids"])) == (expected, "To:<EMAIL_1>")
    scored_ids = [int(token_id) for entries in response["prompt_logprobs"][1:] for token_id in entries]
    for seen in (response["prompt_text"], spelt(response["prompt_token_ids"]), spelt(scored_ids)):
        assert seen.endswith("<SECRET_1>:<EMAIL_1>:") and "hunter" not in seen

    events = re.findall(r"^data: (\{.*)$", chat(gateway, **request, stream=True), re.MULTILINE)
    pieces = [json.loads(event)["choices"][0] for event in events]
    assert "".join(piece["delta"].get("content", "") for piece in pieces) == expected
    assert [token_id for piece in pieces for token_id in piece["token_ids"]] == choice["token_ids"]

    with grpc.insecure_channel(gateway.grpc) as channel:
        replies = list(InferenceStub(channel).Generate(GenerateRequest(**request, max_tokens=40, priority=-1)))
    assert "".join(reply.text for reply in replies) == expected
    assert [token_id for reply in replies for token_id in reply.token_ids] == choice["token_ids"]
    assert list(replies[0].prompt_token_ids) == response["prompt_token_ids"]


def test_a_banned_value_is_not_put_back_however_the_model_spells_its_placeholder(gateway):
    def content(**fields):
        reply = chat(gateway, structured_outputs={"grammar": 'root ::= "EMAIL_" "1!"'}, **fields)
        return json.loads(reply)["choices"][0]["message"]["content"]

    assert content(bad_words=["other"]) == f"{ADDRESS}!"
    assert content(bad_words=[ADDRESS]) == "EMAIL_1!"
