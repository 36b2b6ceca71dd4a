"""Token ids, reports on the prompt, bans, grammars and a chat's echo, through HTTP and gRPC and the real engine."""

import json
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from serving import fetch
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub
from tiny_model import END_ID

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
A, B, C = range(64, 67)  # the tokens "a", "b" and "c"


def post(server, path, **body):
    status, reply = fetch(server.url + path, {"seed": 1, "max_tokens": 8} | body)
    assert status == 200, reply
    if body.get("stream"):
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", reply, re.MULTILINE)]
    return json.loads(reply)


def choice(server, **body):
    return post(server, COMPLETIONS, **{"prompt": "abc"} | body)["choices"][0]


def refusal(server, **body):
    status, reply = fetch(server.url + COMPLETIONS, {"prompt": "abc"} | body)
    assert status == 400, reply
    return json.loads(reply)["error"]


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": [A, B, C]},
        {"allowed_token_ids": [A, B, C], "bad_words": ["aa", "bb", "cc"], "priority": -3},
        {"structured_outputs": {"grammar": 'root ::= "abc" root | "abd"{40}'}},
        {"prompt_logprobs": 2, "logprobs": 0, "logprob_token_ids": [B], "truncate_prompt_tokens": 2},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_response_is_the_same_at_every_k(server, options):
    request = {"temperature": 0, "max_tokens": 120, "logprobs": 2, "return_token_ids": True} | options
    server.set_k(0)
    plain = choice(server, **request, cache_salt="plain")
    server.set_k(5)
    with server.accepting_drafts(at_least=5):
        assert choice(server, **request) == plain


def test_token_ids_are_all_that_usage_counts_streamed_or_not(server):
    request = {"messages": HELLO, "n": 3, "max_tokens": 40, "stop": "cc", "allowed_token_ids": [A, B, C, END_ID]}
    request |= {"return_token_ids": True, "return_prompt_text": True, "logit_bias": {END_ID: -1}}
    whole = post(server, CHAT, **request)
    assert whole["prompt_text"] == "<|start|>user\nHello<|end|><|start|>assistant\n"
    assert whole["prompt_token_ids"] == json.loads(fetch(server.url + "/tokenize", {"messages": HELLO})[1])["tokens"]
    assert sum(len(each["token_ids"]) for each in whole["choices"]) == whole["usage"]["completion_tokens"]
    for each in whole["choices"]:
        ending = [C, C] if each["stop_reason"] else [END_ID]
        assert each["token_ids"] == [ord(letter) - ord("a") + A for letter in each["message"]["content"]] + ending

    chunks = post(server, CHAT, **request, stream=True)
    for index, each in enumerate(whole["choices"]):
        first, *others = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert (first["prompt_token_ids"], first["prompt_text"]) == (whole["prompt_token_ids"], whole["prompt_text"])
        assert not any("prompt_token_ids" in chunk for chunk in others)
        streamed = [token for chunk in (first, *others) for token in chunk["choices"][0].get("token_ids", ())]
        assert streamed == each["token_ids"]


def test_a_prompt_that_is_returned_as_ids_is_not_echoed(server):
    echoed = choice(server, echo=True, return_token_ids=True, logprobs=0)
    assert echoed == choice(server, return_token_ids=True, logprobs=0)
    assert echoed["prompt_token_ids"] == [A, B, C]
    assert choice(server, echo=True, return_token_ids=True, max_tokens=0)["token_ids"] == []


def test_prompt_logprobs_are_those_of_transformers_over_many_chunks_and_beside_a_cached_prefix(server, model):
    prompt = random.Random(0).choices(range(256), k=300)
    choice(server, prompt=prompt)
    first, *reported = choice(server, prompt=prompt, prompt_logprobs=3)["prompt_logprobs"]
    assert first is None
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)

    for token, entries, row in zip(prompt[1:], reported, expected, strict=True):
        assert next(iter(entries)) == str(token)
        assert {1, 2, 3} <= {entry["rank"] for entry in entries.values()} and len(entries) <= 4
        for token_id, entry in entries.items():
            assert entry["logprob"] == pytest.approx(float(row[int(token_id)]), abs=0.2)
            assert entry["logprob"] == pytest.approx(float(row.topk(entry["rank"]).values[-1]), abs=0.2)


def test_an_echo_and_a_report_each_get_their_own_number_of_alternatives(server):
    scoring = {"echo": True, "max_tokens": 0}
    for num_echoed, num_reported in [(1, 4), (4, 0)]:
        both = choice(server, **scoring, logprobs=num_echoed, prompt_logprobs=num_reported)
        assert both["logprobs"] == choice(server, **scoring, logprobs=num_echoed)["logprobs"]
        assert both["prompt_logprobs"] == choice(server, prompt_logprobs=num_reported)["prompt_logprobs"]
    assert both["prompt_logprobs"][1][str(B)]["logprob"] == both["logprobs"]["token_logprobs"][1]
    assert both["prompt_logprobs"][1][str(B)]["decoded_token"] == "b"


def test_a_chat_reports_on_its_prompt_once_and_only_if_asked(server):
    reported = post(server, CHAT, messages=HELLO, n=3, prompt_logprobs=0, return_token_ids=True)
    as_completion = choice(server, prompt=reported["prompt_token_ids"], prompt_logprobs=0)
    assert reported["prompt_logprobs"] == as_completion["prompt_logprobs"]
    assert post(server, CHAT, messages=HELLO)["prompt_logprobs"] is None


def test_listed_tokens_are_reported_beside_the_chosen_one(server):
    request = {"max_tokens": 1, "return_tokens_as_token_ids": True, "allowed_token_ids": [A]}
    [likeliest] = choice(server, **request, logprobs=20)["logprobs"]["top_logprobs"]
    name = list(likeliest)[7]
    listed = [int(name.removeprefix("token_id:"))] * 2
    [reported] = choice(server, **request, logprobs=5, logprob_token_ids=listed)["logprobs"]["top_logprobs"]
    assert reported == {key: likeliest[key] for key in (name, f"token_id:{A}")}

    chat = post(server, CHAT, messages=HELLO, **request, logprobs=True, logprob_token_ids=[B])
    [token] = chat["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in token["top_logprobs"]] == [f"token_id:{A}", f"token_id:{B}"]


def test_a_bad_word_is_written_neither_first_nor_after_a_space(server):
    request = {"max_tokens": 200, "temperature": 2, "allowed_token_ids": [A, B, C, 220]}
    assert " ab" in choice(server, **request)["text"]
    text = choice(server, **request, bad_words=["ab", " c"])["text"]
    assert set(text) == set("ab ") and "ab" not in text


def test_a_grammar_ends_a_response_whose_allowed_tokens_have_no_end_token(server):
    ended = choice(server, structured_outputs={"grammar": "root ::= [a-z]{3}"}, allowed_token_ids=[B])
    assert (ended["text"], ended["finish_reason"]) == ("bbb", "stop")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"allowed_token_ids": [258]}, "out of vocabulary"),
        ({"logprob_token_ids": [258], "logprobs": 0}, "out of vocabulary"),
        ({"allowed_token_ids": [A], "bad_words": ["a"]}, "rules out all"),
        ({"allowed_token_ids": [END_ID], "min_tokens": 1}, "only stop tokens"),
        ({"allowed_token_ids": [A] * 2**16, "n": 65}, "times the completions"),
        ({"allowed_token_ids": [A], "bad_words": ["aaa"]}, "cannot go on"),
        ({"bad_words": [" "]}, "only white space"),
        ({"bad_words": [letter * 256 for letter in "abcd"]}, "the limit is 2048"),
        ({"prompt": "a" * 2000, "n": 128, "prompt_logprobs": 20}, "'prompt_logprobs' could come to"),
    ],
)
def test_options_that_cannot_be_met_are_refused_with_the_cause(server, options, says):
    assert says in refusal(server, **options)["message"]


@pytest.mark.parametrize(
    ("role", "options", "is_echoed"),
    [("assistant", {"continue_final_message": True}, True), ("assistant", {}, True), ("user", {}, False)],
)
def test_a_chat_echoes_a_last_message_of_the_role_that_answers(server, role, options, is_echoed):
    request = {"messages": [*HELLO, {"role": role, "content": "Stop. "}], "stop": "Stop", "logprobs": True} | options
    [plain] = post(server, CHAT, **request)["choices"]
    expected = "Stop. " * is_echoed + plain["message"]["content"]
    [echoed] = post(server, CHAT, **request, echo=True)["choices"]
    assert (echoed["message"]["content"], echoed["logprobs"]) == (expected, plain["logprobs"])
    chunks = post(server, CHAT, **request, echo=True, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected


def test_grpc_gives_what_http_gives_in_replies_of_a_bounded_size(server, channel):
    request = {"prompt": "abc" * 500, "seed": 1, "max_tokens": 20, "prompt_logprobs": 1, "return_token_ids": True}
    request |= {"truncate_prompt_tokens": 1100, "truncation_side": "right", "priority": 2, "bad_words": ["ab"]}
    request |= {"allowed_token_ids": [A, B, C], "structured_outputs": {"grammar": "root ::= [a-z]+"}}
    expected = choice(server, **request)
    replies = list(InferenceStub(channel).Generate(GenerateRequest(**request)))

    assert [token for reply in replies for token in reply.token_ids] == expected["token_ids"]
    assert [token for reply in replies for token in reply.prompt_token_ids] == ([A, B, C] * 500)[:1100]
    assert [len(reply.prompt_logprobs) for reply in replies[:3]] == [1024, 76, 0]
    first, *scored = [token for reply in replies for token in reply.prompt_logprobs]
    assert not first.HasField("logprob")
    for token, entries in zip(scored, expected["prompt_logprobs"][1:], strict=True):
        assert (token.logprob, token.rank) == (entries[str(token.id)]["logprob"], entries[str(token.id)]["rank"])
        assert entries[str(token.top_logprobs[0].id)]["rank"] == 1
