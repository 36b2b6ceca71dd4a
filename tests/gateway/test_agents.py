"""SDKs and agent frameworks finish a streamed tool loop with default settings, directly and behind a gateway.

The model has learnt to think, call `mail` for the address in the question, and then confirm. Behind the gateway it sees
only a placeholder, so the tool gets the address only if the gateway restores it.
"""

import json
from dataclasses import dataclass

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import taught_model
from gateways import RoutesFileGateway, revision
from serving import Server
from specfleet_api.routes import Fallback

TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}<|start|>{{ m.content.split('</think>')[-1] | trim }}"
    '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|end|>'
    "{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}:{% endif %}"
)
KEY = "sk-fallback"  # The shared gateway has it for fallbacks.
ADDRESS = "ann@corp.io"
PLACEHOLDER = "<EMAIL_1>"
QUESTION = f"Greet {ADDRESS}"
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}


def lessons_for(address, mark):
    """`mark` ends the answer, and shows whether the model saw the address."""
    tools = [{"function": {"name": "mail"}}]
    asked = [{"role": "user", "content": f"Greet {address}"}]
    call = {"function": {"name": "mail", "arguments": {"to": address}}}
    called = [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "sent"}]
    written_call = f'<tool_call>\n{{"name": "mail", "arguments": {{"to": "{address}"}}}}\n</tool_call>'
    return [
        ({"conversation": asked, "tools": tools}, f"<think>Mail {address}</think>{written_call}"),
        ({"conversation": called, "tools": tools}, f"<think>Done</think>Told {address}{mark}"),
    ]


@dataclass
class Endpoint:
    url: str
    answer: str

    def openai_client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=KEY)

    def anthropic_client(self, key=KEY):
        return anthropic.AsyncAnthropic(base_url=self.url, api_key=key)


@pytest.fixture(scope="module")
def taught_server(tmp_path_factory):
    # A "<" might begin another placeholder, so the gateway holds it back until the text ends.
    lessons = lessons_for(ADDRESS, "!") + lessons_for(PLACEHOLDER, "<")
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    model = taught_model.write(tmp_path_factory.mktemp("taught"), TEMPLATE, added, lessons)
    config = json.loads((model / "generation_config.json").read_text())
    (model / "generation_config.json").write_text(json.dumps(config | {"do_sample": False}))
    flags = "--served-model-name", "taught", "--kv-cache-size", "8Mi"
    with Server(tmp_path_factory.mktemp("server"), model, *flags, environment={"SPECFLEET_API_KEY": KEY}) as server:
        yield server.ready()


@pytest.fixture(scope="module", params=["direct", "gateway"])
def endpoint(request, taught_server, tmp_path_factory):
    if request.param == "direct":
        yield Endpoint(taught_server.url, f"Told {ADDRESS}!")
        return
    folder = tmp_path_factory.mktemp("gateway")
    with RoutesFileGateway(folder, "--no-names", redact="personal-data") as gateway:
        gateway.set_routes(revision(taught_server))
        yield Endpoint(f"http://{gateway.address('HTTP')}", f"Told {ADDRESS}<")


@pytest.fixture
def mailed():
    return []


@pytest.fixture
def mail(mailed):
    def mail(to: str) -> str:
        """Sends a greeting."""
        mailed.append(to)
        return "sent"

    return mail


async def test_openai_chat(endpoint, mail, mailed):
    tools = [{"type": "function", "function": {"name": "mail", "parameters": SCHEMA}}]
    messages = [{"role": "user", "content": QUESTION}]
    async with endpoint.openai_client() as client:
        for _ in range(2):
            async with client.chat.completions.stream(model="taught", messages=messages, tools=tools) as stream:
                message = (await stream.get_final_completion()).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                result = mail(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (mailed, message.content) == ([ADDRESS], endpoint.answer)


async def test_openai_responses(endpoint, mail, mailed):
    options = {"model": "taught", "tools": [{"type": "function", "name": "mail", "parameters": SCHEMA}]}
    items = [{"role": "user", "content": QUESTION}]
    streamed = {}
    async with endpoint.openai_client() as client:
        for _ in range(2):
            async with client.responses.stream(input=items, **options) as stream:
                events = [event async for event in stream]
                response = await stream.get_final_response()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            for event in events:
                if event.type.endswith(".delta"):
                    streamed[event.item_id] = streamed.get(event.item_id, "") + event.delta

            whole = await client.responses.create(input=items, **options)
            assert (whole.output_text, whole.output[0].content) == (response.output_text, response.output[0].content)
            assert (await client.responses.input_tokens.count(input=items, **options)).input_tokens == (
                whole.usage.input_tokens
            )

            items += response.output
            for call in [item for item in response.output if item.type == "function_call"]:
                result = mail(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert (mailed, response.output_text) == ([ADDRESS], endpoint.answer)
    assert list(streamed.values()) == [f"Mail {ADDRESS}", json.dumps({"to": ADDRESS}), "Done", endpoint.answer]


async def test_anthropic_messages(endpoint, mail, mailed):
    options = {"model": "taught", "tools": [{"name": "mail", "input_schema": SCHEMA}], "system": "Be kind."}
    messages = [{"role": "user", "content": QUESTION}]
    turns = []
    async with endpoint.anthropic_client() as client:
        for _ in range(2):
            async with client.messages.stream(messages=messages, max_tokens=8192, **options) as stream:
                message = await stream.get_final_message()
            turns.append((message.content[0].thinking, message.stop_reason))

            whole = await client.messages.create(messages=messages, max_tokens=8192, **options)
            fields = {"exclude": {"id", "parsed_output"}, "exclude_none": True}
            assert whole.content[1].model_dump(**fields) == message.content[1].model_dump(**fields)
            counted = await client.messages.count_tokens(messages=messages, **options)
            assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens

            messages.append({"role": "assistant", "content": message.content})
            for call in [block for block in message.content if block.type == "tool_use"]:
                result = {"type": "tool_result", "tool_use_id": call.id, "content": mail(**call.input)}
                messages.append({"role": "user", "content": [result]})
    assert turns == [(f"Mail {ADDRESS}", "tool_use"), ("Done", "end_turn")]
    assert (mailed, message.content[1].text) == ([ADDRESS], endpoint.answer)


async def test_openai_agents(endpoint, mail, mailed):
    async with endpoint.openai_client() as client:
        # Its traces would go to OpenAI.
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
        agent = agents.Agent("greeter", instructions="Be kind.", model="taught", tools=[agents.function_tool(mail)])
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in run.stream_events():
            pass
    assert (mailed, run.final_output) == ([ADDRESS], endpoint.answer)


@pytest.mark.parametrize("model_class", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
async def test_pydantic_ai(endpoint, mail, mailed, model_class):
    async with endpoint.openai_client() as openai_client, endpoint.anthropic_client() as anthropic_client:
        provider = OpenAIProvider(openai_client=openai_client)
        if model_class is AnthropicModel:
            provider = AnthropicProvider(anthropic_client=anthropic_client)
        agent = pydantic_ai.Agent(model_class("taught", provider=provider), instructions="Be kind.", tools=[mail])
        async with agent.run_stream(QUESTION) as run:
            answer = await run.get_output()
    assert (mailed, answer) == ([ADDRESS], endpoint.answer)


async def test_each_sdk_raises_its_own_errors(endpoint):
    asking = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    async with endpoint.anthropic_client(key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await client.messages.create(model="taught", **asking)
        assert refusal.value.body["error"]["type"] == "authentication_error"
    async with endpoint.anthropic_client() as client:
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            await client.messages.create(model="other", **asking)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await client.messages.create(
                model="taught", system="Hi", max_tokens=4, messages=[{"role": "user", "content": "a b " * 2000}]
            )
        image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content") as refusal:
            await client.messages.create(model="taught", max_tokens=4, messages=[{"role": "user", "content": [image]}])
        assert refusal.value.body["type"] == "error"
    async with endpoint.openai_client() as client:
        with pytest.raises(openai.BadRequestError, match="Send all of it in 'input'") as refusal:
            await client.responses.create(model="taught", input="Hi", previous_response_id="resp_1")
        assert refusal.value.param == "previous_response_id"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "tool"),
    [
        ("/v1/responses", "input", {"type": "function", "name": "mail", "parameters": SCHEMA}),
        ("/v1/messages", "messages", {"name": "mail", "input_schema": SCHEMA}),
    ],
)
def test_a_request_fails_over_in_its_own_api(gateway, pod, taught_server, path, field, tool, stream):
    fallback = Fallback(url=f"{taught_server.url}/v1", key_variable="FALLBACK_KEY")
    gateway.set_routes(revision(pod), fallbacks=[fallback])
    pod.status = 500
    body = {"model": "taught", field: [{"role": "user", "content": QUESTION}], "tools": [tool], "stream": stream}
    response = gateway.ask(body, path=path)
    assert (response.status, response.route) == (200, "fallback-1")
    assert [request.path for request in pod.requests] == [path]
    assert '"name":"mail"' in response.text
