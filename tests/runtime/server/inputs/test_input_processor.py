import asyncio
import json
import shutil
import threading
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from api_requests import chat_request, completion_request, conversation
from specfleet_api.pod import StartError
from specfleet_api.stats import EngineInfo
from specfleet_protocol.errors import RequestError
from specfleet_runtime.loading.hub import fetch
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.input_processor import InputProcessor
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
from specfleet_serving.resources.offload import HUGE_BYTES
from tiny_model import END_ID

INFO = EngineInfo("cpu", "bf16", "fp8", kv_tokens=8192, max_context=8192, vocab_size=49152, commits={})
MESSAGES = [{"role": "user", "content": "Hello"}]
HELLO = chat_request(messages=MESSAGES)


@pytest.fixture
def folder(tmp_path, model):
    return shutil.copytree(model, tmp_path / "model")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def input_processor(folder):
    model_tokenizer = ModelTokenizer("m", folder)
    return InputProcessor(model_tokenizer, ChatTemplate(model_tokenizer.hf_tokenizer), INFO)


async def submitted(folder, request, caller=b""):
    [completion] = await input_processor(folder).process(request, caller, 0.0)
    return completion.engine_request


async def test_end_tokens_come_from_the_generation_config_and_the_tokenizer(folder):
    edit(folder / "generation_config.json", eos_token_id=[0, 7])
    assert (await submitted(folder, HELLO)).stop_tokens == {0, 7, END_ID}


async def test_the_generation_config_gives_the_defaults_that_a_request_leaves_out(folder):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    edit(folder / "generation_config.json", **config, max_new_tokens=70)
    engine_request = await submitted(folder, HELLO)
    assert ({name: getattr(engine_request.sampling, name) for name in config}, engine_request.max_tokens) == (
        config,
        70,
    )
    own = await submitted(folder, chat_request(messages=MESSAGES, temperature=1, top_k=-1, top_p=None))
    assert (own.sampling.temperature, own.sampling.top_k, own.sampling.top_p) == (1, 0, 0.9)
    edit(folder / "generation_config.json", top_p=7)
    with pytest.raises(StartError, match=r"generation config of m .*'top_p'"):
        input_processor(folder)


async def test_a_template_that_refuses_or_is_missing_is_the_clients_error(folder):
    for source, says in [("{{ raise_exception('Roles must alternate') }}", "must alternate"), ("{{ 1 + '' }}", "int")]:
        (folder / "chat_template.jinja").write_text(source)
        with pytest.raises(RequestError, match=says):
            await submitted(folder, HELLO)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        await submitted(folder, HELLO)


def test_a_request_sets_a_templates_variables_but_not_the_template(folder):
    (folder / "chat_template.jinja").write_text("{{ enable_thinking }} {{ documents[0].text }}")
    template = ChatTemplate(ModelTokenizer("m", folder).hf_tokenizer)

    def render(**variables):
        return template.render(
            conversation(messages=MESSAGES, chat_template_kwargs=variables, documents=[{"text": "d"}])
        )

    assert render(enable_thinking=False) == "False d"
    with pytest.raises(RequestError, match=r"chat_template_kwargs\.chat_template"):
        render(chat_template="{{ 1 }}")


async def test_a_short_prompt_passes_while_huge_ones_and_a_schema_are_prepared(folder, monkeypatch):
    processor = input_processor(folder)
    released = threading.Event()
    threads = set()

    def hold(owner, name, applies):
        work = getattr(owner, name)

        def held(subject, *more, **options):
            if applies(subject):
                threads.add(threading.current_thread())
                assert released.wait(60), "the short prompt waited for this"
            return work(subject, *more, **options)

        monkeypatch.setattr(owner, name, held)

    hold(processor.renderer, "_encode", lambda text: len(text) > HUGE_BYTES)
    hold(processor._grammar_builder, "_compile", bool)
    slow = [completion_request(prompt="a" * (HUGE_BYTES + 1), truncate_prompt_tokens=10)] * 5
    slow.append(completion_request(prompt="a", structured_outputs={"json_object": True}))
    tasks = [asyncio.create_task(processor.process(request, b"", 0.0)) for request in slow]
    await asyncio.sleep(0)
    assert await processor.process(completion_request(prompt="a" * 5000), b"", 0.0)
    released.set()
    await asyncio.gather(*tasks)
    assert len(threads) == 2, "huge prompts should take turns"


@pytest.mark.hub
async def test_a_real_checkpoint_is_tokenised_as_transformers_does_it():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=False).folder
    prompts = input_processor(folder).renderer
    oracle = AutoTokenizer.from_pretrained(folder)
    text = "In 2024, 1,234.5 km\tof\r\n\n  naïve 日本語 🍒 isn't x=12;"
    messages = [{"role": "user", "content": text}]
    assert list((await prompts.render(completion_request(prompt=text)))[0].token_ids) == oracle.encode(text)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list((await prompts.render(chat_request(messages=messages)))[0].token_ids) == expected


@pytest.mark.parametrize(
    ("num_kept", "side", "kept", "echoed"),
    [
        (4, "left", "<|start|>de<|end|>", "de"),
        (4, "right", "<|start|><|end|>a<|end|>", "<|end|>a"),
        (2, "right", "<|start|><|end|>", ""),
        (1, "left", "<|end|>", "<|end|>"),
    ],
)
async def test_truncation_spares_the_tokenizers_own_tokens_and_an_echo_hides_them(folder, num_kept, side, kept, echoed):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special_tokens = [("<|start|>", END_ID + 1), ("<|end|>", END_ID)]
    tokenizer.post_processor = TemplateProcessing("<|start|> $A <|end|>", special_tokens=special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))

    request = completion_request(
        prompt="<|end|>abcde", truncate_prompt_tokens=num_kept, truncation_side=side, echo=True
    )
    [prompt] = await input_processor(folder).renderer.render(request)
    assert (tokenizer.decode(prompt.token_ids, skip_special_tokens=False), prompt.echo.text) == (kept, echoed)


async def test_a_bad_word_that_the_model_has_no_token_for_bans_nothing(folder):
    model_tokenizer = ModelTokenizer("m", folder)
    narrow = InputProcessor(model_tokenizer, ChatTemplate(model_tokenizer.hf_tokenizer), replace(INFO, vocab_size=257))
    [completion] = await narrow.process(completion_request(prompt="a", bad_words=["<|start|>", "a"]), b"", 0.0)
    assert set(completion.engine_request.sampling.bad_words_token_ids) == {(64,), (220, 64)}
