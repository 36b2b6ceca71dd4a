from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc

from specfleet_protocol.conversion import to_request
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, CompletionRequest, Request
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1 import inference_pb2_grpc

REGENERATE = (
    "python -m grpc_tools.protoc -Iruntime --python_out=runtime --pyi_out=runtime --grpc_python_out=runtime "
    "runtime/specfleet_protocol/v1/inference.proto"
)


def test_the_stubs_match_the_proto_file(tmp_path):
    """Descriptors are compared, because the text of the stubs varies with the generator's version."""
    root = Path(pb.__file__).parents[2]
    assert protoc.main(["protoc", f"-I{root}", f"-o{tmp_path / 'set'}", str(root / pb.DESCRIPTOR.name)]) == 0
    [compiled] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for field in (field for message in compiled.message_type for field in message.field):
        field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb), REGENERATE
    methods = {name for name in vars(inference_pb2_grpc.InferenceServicer) if not name.startswith("_")}
    assert methods == {method.name for method in compiled.service[0].method}, REGENERATE


def test_grpc_has_every_option_that_shapes_an_answer():
    options = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {"prompt", "prompt_token_ids", "messages"}
    assert options == set(Request.model_fields) - {"stream", "stream_options", "user"}


def test_a_zero_is_kept_and_an_unset_option_takes_the_default():
    request = to_request(pb.GenerateRequest(prompt="a", temperature=0, seed=0, stop=["x"]))
    assert request == CompletionRequest(prompt="a", temperature=0, seed=0, stop=["x"])
    assert to_request(pb.GenerateRequest(prompt_token_ids=[1, 2])) == CompletionRequest(prompt=[1, 2])
    messages = [{"role": "user", "content": ""}]
    assert to_request(pb.GenerateRequest(messages=messages)) == ChatRequest(messages=messages)


@pytest.mark.parametrize("fields", [{}, {"prompt": "a", "prompt_token_ids": [1]}])
def test_a_request_has_exactly_one_input(fields):
    with pytest.raises(RequestError, match="exactly one"):
        to_request(pb.GenerateRequest(**fields))
