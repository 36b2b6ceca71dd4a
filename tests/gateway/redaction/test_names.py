import asyncio
import json
import multiprocessing

import pytest
from typer.testing import CliRunner

from redacting import preprocess, redact, redacted_texts, user
from specfleet_cli.main import app
from specfleet_gateway.redaction import NameModelError, Redactor
from specfleet_gateway.redaction.ner import name_model
from specfleet_protocol.errors import RequestError
from specfleet_protocol.openai.requests import parse_chat_request

INTRODUCTION = "My name is Margaret Thompson and I live in Chicago."


@pytest.fixture(scope="module")
def redactor():
    name_model.fetch()
    with asyncio.Runner() as runner:
        redactor = runner.run(Redactor(personal_data=True).__aenter__())
    yield redactor
    redactor.names.close()


async def test_names_and_places_keep_their_placeholders_through_a_conversation(redactor):
    turns = [INTRODUCTION, "x = [Margaret Thompson's, Chicago]", "David Miller flew from Chicago to Berlin."]
    assert await redacted_texts(redactor, *turns) == [
        "My name is <PERSON_1> and I live in <PLACE_1>.",
        "x = [<PERSON_1>'s, <PLACE_1>]",
        "<PERSON_2> flew from <PLACE_1> to <PLACE_2>.",
    ]


async def test_names_are_found_in_tools_and_behind_escapes_but_not_in_the_protocols_words(redactor):
    arguments = json.dumps({"note": INTRODUCTION.replace("g", "\u200bg")})
    call = {"id": "Chicago", "function": {"name": "Chicago", "arguments": arguments}}
    chat = {"model": "Chicago", "messages": [{"role": "assistant", "tool_calls": [call]}, user("Chicago")]}
    redacted = await redact(redactor, chat)
    assert set(redacted.values.values()) == {"Margaret Thompson", "Chicago"}
    assert redacted.body.count(b"Chicago") == 3
    assert redacted.request["messages"][1] == user("<PLACE_1>")


async def test_a_name_in_a_custom_role_is_redacted_and_the_role_stays_valid(redactor):
    redacted = await redact(redactor, {"messages": [{"role": "Margaret Thompson", "content": INTRODUCTION}]})
    [message] = parse_chat_request(redacted.request).conversation.messages
    assert (message.role, message.content) == ("<PERSON_1>", "My name is <PERSON_1> and I live in <PLACE_1>.")


async def test_a_name_at_the_end_of_a_long_paragraph_is_found(redactor):
    [text] = await redacted_texts(redactor, "It rained all day. " * 300 + INTRODUCTION)
    assert text.endswith("day. My name is <PERSON_1> and I live in <PLACE_1>.")


async def test_earlier_turns_are_analysed_once_for_each_key(redactor):
    async def analysed(turns, key):
        before = redactor.names.num_analyzed_chunks
        await redacted_texts(
            redactor, *(f"This is turn {turn}." for turn in range(turns)), headers={"authorization": key}
        )
        return redactor.names.num_analyzed_chunks - before

    assert [await analysed(5, "a"), await analysed(6, "a"), await analysed(6, "b")] == [5, 1, 6]


async def test_a_short_prompt_overtakes_queued_documents(redactor):
    def document(number):
        return "\n\n".join(f"Report {number}, part {part}. " + "It rained all day. " * 200 for part in range(6))

    bodies = [json.dumps({"prompt": text}).encode() for text in [*map(document, range(24)), "Ask David Miller now."]]
    before = redactor.names.num_analyzed_chunks
    crowd = [asyncio.create_task(preprocess(redactor, "/v1/completions", {}, body)) for body in bodies[:-1]]
    while redactor.names.num_analyzed_chunks == before:  # noqa: ASYNC110 (it has no event)
        await asyncio.sleep(0.01)
    before = redactor.names.num_analyzed_chunks
    short = await preprocess(redactor, "/v1/completions", {}, bodies[-1])
    paragraphs_meanwhile = redactor.names.num_analyzed_chunks - before
    for task in crowd:
        task.cancel()
    assert b"<PERSON_1>" in short.body
    assert paragraphs_meanwhile < 16  # In the order of arrival there would be 48.


async def test_too_much_text_is_refused_before_any_is_analysed(redactor):
    before = redactor.names.num_analyzed_chunks
    with pytest.raises(RequestError, match="more new text"):
        await redacted_texts(redactor, "\n\n".join(f"line {number}" for number in range(9000)))
    assert redactor.names.num_analyzed_chunks == before


async def test_a_dead_recognizer_refuses_the_request_and_is_replaced():
    name_model.fetch()
    others = set(multiprocessing.active_children())
    async with Redactor(personal_data=True) as redactor:
        [process] = set(multiprocessing.active_children()) - others
        process.kill()
        with pytest.raises(RequestError) as refusal:
            await redacted_texts(redactor, INTRODUCTION)
        assert refusal.value.status == 503
        assert "<PERSON_1>" in (await redacted_texts(redactor, INTRODUCTION))[0]


def test_a_missing_model_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv(name_model.VARIABLE, str(tmp_path))
    with pytest.raises(NameModelError, match="specfleet fetch-name-model"):
        Redactor(personal_data=True)


def test_a_download_with_another_digest_is_not_installed(monkeypatch, tmp_path):
    monkeypatch.setenv(name_model.VARIABLE, str(tmp_path / "model"))
    monkeypatch.setattr(name_model, "SHA256", "0" * 64)
    result = CliRunner().invoke(app, ["fetch-name-model"])
    assert result.exit_code == 1
    assert "SHA-256" in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Margaret Thompson", "Nkechi Okonkwo", "Will Smith"])
@pytest.mark.parametrize(
    "record",
    [
        '{{"id":7,"name":"{}","plan":"gold"}}',
        "{{'id': 7, 'customerName': '{}'}}",
        "id: 7\nassignee: {}\nplan: gold",
        "<user><name>{}</name></user>",
        "id,name,plan\n7,{},gold",
        'User(id=7, full_name="{}")',
    ],
)
async def test_a_name_in_a_record_is_known_by_its_label(redactor, record, name):
    assert await redacted_texts(redactor, record.format(name)) == [record.format("<PERSON_1>")]


async def test_a_name_in_a_record_is_found_under_any_label(redactor):
    record = '{{"rows":[[7,"{}","gold"]],"note":"Call {} back"}}'
    assert await redacted_texts(redactor, record.format("Margaret Thompson", "David Miller")) == [
        record.format("<PERSON_1>", "<PERSON_2>")
    ]


async def test_a_label_tells_people_and_places_from_things(redactor):
    things = '{"name":"Wireless Mouse","file_name":"notes.txt","tool":{"name":"get_weather"},"lastName":"Last name"}'
    person = '{{"first_name":"{}","city":"{}"}}'
    assert await redacted_texts(redactor, things, person.format("will", "Nether Wallop")) == [
        things,
        person.format("<PERSON_1>", "<PLACE_1>"),
    ]


@pytest.mark.parametrize(
    ("parent", "placeholder"), [("auth", "<PERSON_1>"), ("key", "<PERSON_1>"), ("password", "<SECRET_1>")]
)
async def test_a_label_for_secrets_does_not_hide_one_for_names(redactor, parent, placeholder):
    redacted = await redact(redactor, {"metadata": {parent: {"name": "lastName", "value": "Vantross"}}})
    assert redacted.request["metadata"][parent]["value"] == placeholder
