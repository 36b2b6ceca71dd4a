import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from serving import until
from specfleet_protocol.requests import MAX_BODY_BYTES
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub


def generate(channel, timeout=None, **fields):
    return InferenceStub(channel).Generate(pb.GenerateRequest(**fields), timeout=timeout)


def test_grpc_gives_the_answer_that_http_gives(channel, client):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "seed": 5, "max_tokens": 40}
    expected = client.chat.completions.create(**request)
    *earlier, last = generate(channel, **request)
    assert "".join(reply.text for reply in [*earlier, last]) == expected.choices[0].message.content
    assert pb.FinishReason.Name(last.finish_reason) == f"FINISH_REASON_{expected.choices[0].finish_reason.upper()}"
    assert last.usage == pb.Usage(**expected.usage.model_dump(include={"prompt_tokens", "completion_tokens"}))
    assert not any(reply.finish_reason or reply.HasField("usage") for reply in earlier)


@pytest.mark.parametrize(
    ("fields", "code", "says"),
    [
        ({"prompt": "a", "top_p": 2}, grpc.StatusCode.INVALID_ARGUMENT, "top_p"),
        ({"prompt_token_ids": [70] * 9000}, grpc.StatusCode.INVALID_ARGUMENT, "9000"),
        ({"prompt": "a", "model": "é" * 50_000}, grpc.StatusCode.NOT_FOUND, "not served"),
        ({"prompt": "a" * MAX_BODY_BYTES}, grpc.StatusCode.RESOURCE_EXHAUSTED, str(MAX_BODY_BYTES)),
    ],
)
def test_a_refusal_has_the_right_status(channel, fields, code, says):
    with pytest.raises(grpc.RpcError) as refusal:
        list(generate(channel, **fields))
    assert refusal.value.code() == code
    assert says in refusal.value.details()


def test_a_cancelled_call_and_a_missed_deadline_free_their_requests(channel, server):
    before = server.metric("specfleet_requests_cancelled_total")
    call = generate(channel, prompt="a", max_tokens=8000, ignore_eos=True)
    next(call)
    call.cancel()
    with server.engine_hung(), pytest.raises(grpc.RpcError) as late:
        list(generate(channel, timeout=1, prompt="a", max_tokens=8000, ignore_eos=True))
    assert late.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    until(lambda: server.metric("specfleet_requests_cancelled_total") == before + 2)


def test_health_and_reflection_describe_the_service(channel):
    for service in ("", "specfleet.v1.Inference"):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "specfleet.v1.Inference" in database.get_services()
    assert database.FindFileContainingSymbol("specfleet.v1.Inference").service[0].method[0].server_streaming
