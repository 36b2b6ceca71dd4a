import asyncio
import json
import shutil
import threading

import pytest
from transformers import AutoTokenizer

from specfleet_api.stats import EngineInfo
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, CompletionRequest
from specfleet_runtime.models.hub import fetch
from specfleet_runtime.server.prompts import Prompts
from tiny_model import END_ID

INFO = EngineInfo("cpu", "bf16", "fp8", kv_tokens=8192, max_context=8192, vocab_size=49152, commits={})
HELLO = ChatRequest(messages=[{"role": "user", "content": "Hello"}])


@pytest.fixture
def folder(tmp_path, model):
    return shutil.copytree(model, tmp_path / "model")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_end_tokens_come_from_the_generation_config_and_the_tokenizer(folder):
    edit(folder / "generation_config.json", eos_token_id=[0, 7])
    assert Prompts("m", folder).end_tokens == {0, 7, END_ID}


async def test_a_checkpoints_own_code_never_runs_and_its_truncation_is_ignored(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    edit(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    edit(folder / "tokenizer.json", truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0})
    assert len(await Prompts("m", folder).encode(CompletionRequest(prompt="Hello"), INFO)) == 5


async def test_a_template_that_refuses_or_is_missing_is_the_clients_error(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(RequestError, match="Roles must alternate"):
        await Prompts("m", folder).encode(HELLO, INFO)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        await Prompts("m", folder).encode(HELLO, INFO)


async def test_a_short_prompt_does_not_wait_behind_a_long_one(folder):
    prompts, release = Prompts("m", folder), threading.Event()
    prompts._worker.submit(release.wait, 60)  # stands for a prompt that takes very long
    long = asyncio.create_task(prompts.encode(CompletionRequest(prompt="a" * 5000), INFO))
    await asyncio.sleep(0)
    assert await prompts.encode(HELLO, INFO)
    assert not long.done()
    release.set()
    assert len(await long) == 5000


@pytest.mark.hub
async def test_a_real_checkpoint_is_tokenised_as_transformers_does_it():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=False).folder
    prompts, oracle = Prompts("m", folder), AutoTokenizer.from_pretrained(folder)
    text = "In 2024, 1,234.5 km\tof\r\n\n  naïve 日本語 🍒 isn't x=12;"
    messages = [{"role": "user", "content": text}]
    assert await prompts.encode(CompletionRequest(prompt=text), INFO) == oracle.encode(text)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert await prompts.encode(ChatRequest(messages=messages), INFO) == expected
