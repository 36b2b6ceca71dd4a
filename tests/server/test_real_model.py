"""SmolLM2-135M, whose answers mean something and whose tokens are words."""

import pytest

from serving import Server

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIST = "apple banana cherry 🍒 日本 " * 8 + "apple"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--max-context", 512, "--kv-cache-size", "32Mi") as server:
        yield server.ready()


def test_a_question_is_answered_and_the_answer_ends_at_the_end_token(client):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    [choice] = client.chat.completions.create(model=MODEL, messages=messages, temperature=0).choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_accepted_runs_change_neither_characters_nor_stop_strings_nor_usage(client, server):
    def stream(**options):
        request = {"model": MODEL, "prompt": LIST, "temperature": 0, "max_tokens": 24, **options}
        *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        return "".join(chunk.choices[0].text for chunk in chunks), last.usage.completion_tokens

    server.set_k(0)
    plain = stream(), stream(stop="本 app")
    assert plain[0][0].startswith(" banana cherry 🍒 日本 apple banana")
    assert plain[1][0] == " banana cherry 🍒 日"
    server.set_k(5)
    assert (stream(), stream(stop="本 app")) == plain
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
