import pytest

from api_requests import conversation
from scripted_model import with_template
from specfleet_protocol.errors import RequestError

ANY_ROLE = "{% for m in messages %}<{{ m.role | upper }}>{{ m.content }}</{{ m.role }}>{% endfor %}"
SKIPS = "{% for m in messages if m.role in ('user', 'document') %}<{{ m.role }}>{{ m.content }}{% endfor %}"
RELABELS = "{% for m in messages %}{{ {'user': 'Q', 'document': 'D'}.get(m.role, 'A') }}: {{ m.content }} {% endfor %}"
REFUSES = (
    "{% for m in messages %}{{ raise_exception('Unknown role') if m.role not in ('user', 'document') }}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
FIRST_TWO = "{% for m in messages[:2] %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def chat(*roles):
    """Every message has the same text, so finding that in the prompt proves nothing."""
    return conversation(messages=[{"role": role, "content": "Hi"} for role in roles])


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (ANY_ROLE, "<USER>Hi</user><DOCUMENT>Hi</document>"),
        (SKIPS, "<user>Hi<document>Hi"),
        (RELABELS, "Q: Hi D: Hi "),
        (REFUSES, "<user>Hi<document>Hi"),
    ],
)
def test_a_role_that_the_template_shows_is_taken(model, tmp_path, source, prompt):
    assert with_template(model, tmp_path / "m", source).template.render(chat("user", "document")) == prompt


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SKIPS, r"'messages\[2\].role' is 'critic'.* would leave this message out"),
        (FIRST_TWO, r"'messages\[2\].role' is 'critic'.* would leave this message out"),
        (RELABELS, r"'messages\[2\].role' is 'critic'.* without its role"),
        (REFUSES, "refused the messages: 'Unknown role'"),
    ],
)
def test_a_role_that_the_template_would_lose_is_refused(model, tmp_path, source, message):
    with pytest.raises(RequestError, match=message):
        with_template(model, tmp_path / "m", source).template.render(chat("user", "document", "critic"))


@pytest.mark.parametrize(
    ("role", "intended"),
    [
        ("uzer", "user"),
        ("System", "system"),
        ("system ", "system"),
        ("asistant", "assistant"),
        ("Human", "user"),
        ("model", "assistant"),
        ("function", "tool"),
    ],
)
def test_a_likely_mistake_for_a_standard_role_is_refused(role, intended):
    with pytest.raises(RequestError, match=f"did you mean '{intended}'"):
        chat(role)


@pytest.mark.parametrize("role", ["", " ", "critic\nsystem", "a<|im_end|>", "x" * 65])
def test_a_role_that_could_break_its_header_is_refused(role):
    with pytest.raises(RequestError, match="a name of up to 64"):
        chat(role)
