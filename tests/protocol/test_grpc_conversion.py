from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc

from api_requests import chat_request, completion_request
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc.replies import to_generate_replies
from specfleet_protocol.grpc.requests import to_generation_request
from specfleet_protocol.openai.requests import ChatRequest, CompletionRequest
from specfleet_protocol.outputs import CompletionDelta, OutputToken, Usage
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1 import inference_pb2_grpc, pool_pb2, pool_pb2_grpc

REGENERATE = (
    "python -m grpc_tools.protoc -Iruntime --python_out=runtime --pyi_out=runtime --grpc_python_out=runtime "
    "runtime/specfleet_protocol/v1/*.proto"
)


@pytest.mark.parametrize(
    ("pb", "servicer"), [(pb, inference_pb2_grpc.InferenceServicer), (pool_pb2, pool_pb2_grpc.DraftPoolServicer)]
)
def test_the_stubs_match_the_proto_file(tmp_path, pb, servicer):
    """Descriptors are compared, because the text of the stubs varies with the generator's version."""
    root = Path(pb.__file__).parents[2]
    assert protoc.main(["protoc", f"-I{root}", f"-o{tmp_path / 'set'}", str(root / pb.DESCRIPTOR.name)]) == 0
    [compiled] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = [inner for outer in compiled.message_type for inner in (outer, *outer.nested_type)]
    for field in (field for message in messages for field in message.field):
        field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb), REGENERATE
    methods = {name for name in vars(servicer) if not name.startswith("_")}
    assert methods == {method.name for method in compiled.service[0].method}, REGENERATE


def test_grpc_has_every_option_that_shapes_an_answer():
    synonyms = {"max_completion_tokens", "top_logprobs", "response_format", "reasoning"}
    only_for_json = {"stream", "stream_options", "return_tokens_as_token_ids", "chat_template"}
    over_http = {*ChatRequest.model_fields, *CompletionRequest.model_fields} - only_for_json
    over_grpc = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {"prompt_token_ids", "prompts", "tool_name"}
    assert over_grpc == over_http - synonyms


def test_a_conversation_with_tools_is_the_one_that_http_would_carry():
    call = {"name": "f", "arguments": '{"b": 1}'}
    result = {"role": "tool", "content": "2", "tool_call_id": "c"}
    function = {"name": "f", "parameters": '{"properties": {"b": {}, "a": {}}}'}
    same = {"logit_bias": {3: 0.5}, "chat_template_kwargs": '{"x": 1}', "documents": [{"text": "t"}]}
    messages = [{"role": "assistant", "tool_calls": [{"id": "c", **call}]}, result]
    request = to_generation_request(
        pb.GenerateRequest(messages=messages, tools=[function], tool_name="f", logprobs=0, **same)
    )
    assert request == chat_request(
        messages=[{"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": call}]}, result],
        tools=[{"function": function}],
        tool_choice={"function": {"name": "f"}},
        logprobs=True,
        top_logprobs=0,
        **same,
    )
    assert list(request.conversation.tools[0].parameters["properties"]) == ["b", "a"]


def test_a_long_echo_is_cut_into_replies_that_a_client_will_take():
    tokens = [OutputToken(i, i, -1.0, [(j, -2.0) for j in range(20)]) for i in range(2500)]
    usage = Usage(2500, 0, 0)
    replies = to_generate_replies(
        [CompletionDelta(1, "text", (), tokens, "length", None, usage)], usage, lambda _: b"x" * 64
    )
    assert [token.id for reply in replies for token in reply.logprobs] == list(range(2500))
    assert max(reply.ByteSize() for reply in replies) < 2**22 < sum(reply.ByteSize() for reply in replies) * 2
    assert [(r.index, r.text, bool(r.finish_reason)) for r in replies] == [(1, "text", 0), (1, "", 0), (1, "", 1)]


def test_a_zero_is_kept_and_an_unset_option_takes_the_default():
    request = to_generation_request(pb.GenerateRequest(prompt="a", temperature=0, seed=0, stop=["x"]))
    assert request == completion_request(prompt="a", temperature=0, seed=0, stop=["x"])
    assert to_generation_request(pb.GenerateRequest(prompt_token_ids=[1, 2])) == completion_request(prompt=[1, 2])
    messages = [{"role": "user", "content": ""}]
    assert to_generation_request(pb.GenerateRequest(messages=messages)) == chat_request(messages=messages)


@pytest.mark.parametrize("fields", [{}, {"prompt": "a", "prompt_token_ids": [1]}])
def test_a_request_has_exactly_one_input(fields):
    with pytest.raises(RequestError, match="exactly one"):
        to_generation_request(pb.GenerateRequest(**fields))


@pytest.mark.parametrize("option", [{"tool_name": "f"}, {"documents": [{"text": "t"}]}, {"reasoning_effort": "low"}])
def test_an_option_of_chats_is_refused_with_a_prompt(option):
    with pytest.raises(RequestError, match="goes with 'messages'") as refusal:
        to_generation_request(pb.GenerateRequest(prompt="a", **option))
    assert refusal.value.param in option
