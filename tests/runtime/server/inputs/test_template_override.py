import pytest

import tiny_model
from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError
from specfleet_protocol.openai.requests import parse_chat_request
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.template_override import override_chat_template, read_chat_template
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def tokenizer(model):
    return ModelTokenizer("m", model).hf_tokenizer


def test_the_flag_is_a_template_or_a_file_as_windows_saves_it(tmp_path):
    source = "{{ messages }}\nend"
    (tmp_path / "chat.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert read_chat_template(source) == read_chat_template(str(tmp_path / "chat.jinja")) == source


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.jinja", None, "No such file"),
        ("empty.jinja", b"", "not a chat template"),
        ("chat_template.json", b'{"chat_template": "{{ messages }}"}', "only Jinja"),
        ("wide.jinja", tiny_model.TEMPLATE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_file_is_never_taken_for_a_template(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StartError, match=message):
        read_chat_template(str(tmp_path / name))


def test_a_template_that_does_not_compile_stops_the_start_and_a_strict_one_does_not(tokenizer):
    override_chat_template(tokenizer, "{{ raise_exception('A system message must come first.') }}")
    with pytest.raises(StartError, match="on line 2"):
        override_chat_template(tokenizer, "a\n{% for %}")


def test_a_requests_template_is_refused_by_default(tokenizer):
    conversation = parse_chat_request(HELLO | {"chat_template": "{{ 6 * 7 }}"}).conversation
    with pytest.raises(RequestError, match="--trust-request-chat-template"):
        ChatTemplate(tokenizer).render(conversation)
    assert ChatTemplate(tokenizer, trusts_request_templates=True).render(conversation) == "42"
