"""Families on their real weights, against transformers in FP32."""

import gc

import pytest
import torch
from transformers import AutoTokenizer

from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.server.inputs.generation_config import GenerationConfig
from transformers_reference import divergence, expected_for, load, log_probabilities, read_with

pytestmark = [pytest.mark.hub, pytest.mark.slow]  # They download 12 GB.

QUESTION = {"role": "user", "content": "How does a lighthouse work?"}
ANSWER = {
    "role": "assistant",
    "content": "A lamp at the top of a tower shines through a Fresnel lens, which gathers its light into a beam. "
    "The lens turns, so that a ship sees a flash every few seconds, and each lighthouse has a rhythm of its own. "
    "Sailors look that rhythm up on a chart, and so learn where they are, even 20 miles from the coast.",
}


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_a_dense_model_matches_transformers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer.apply_chat_template([QUESTION, ANSWER], tokenize=False)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    checkpoint = Checkpoint(name)
    assert checkpoint.tokenizer.encode(text, add_special_tokens=False).ids == tokens
    assert tokenizer.eos_token_id in GenerationConfig.load(name, checkpoint.folder).eos_token_ids

    expected = expected_for(name, tokens)
    # FP8 is judged on the answer. A chat model is not trained to predict its system prompt, and there granite's
    # predictions swing with any rounding.
    num_answer_tokens = len(tokenizer.encode(ANSWER["content"], add_special_tokens=False))
    for fp8, num_judged, max_divergence in ((False, len(tokens), 1e-3), (True, num_answer_tokens, 0.03)):
        gc.collect()  # SmolLM3 takes 12 GB in FP32, so only one model is held at a time.
        ours = read_with(load(name, fp8, max_model_len=1024), tokens, fp8_cache=fp8)[-num_judged:]
        # Both are normalised again, since transformers also gives logits to the ids that pad the vocabulary.
        distance = divergence(ours, torch.log_softmax(expected[-num_judged:, : ours.shape[1]], -1))
        print(f"{name}, {num_judged} tokens, {'FP8' if fp8 else 'BF16'} weights and cache: KL {distance:.5f}")
        assert distance < max_divergence


@pytest.mark.parametrize(
    ("weights", "kv_cache", "max_divergence"), [("checkpoint", "bf16", 3e-3), ("fp8", "fp8", 0.03)]
)
def test_granite_moe_matches_transformers(weights, kv_cache, max_divergence):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    chat = [{"role": "user", "content": "How does a lighthouse work?"}]
    template = AutoTokenizer.from_pretrained(name).apply_chat_template
    prompt = template(chat, add_generation_prompt=True)["input_ids"]
    settings = {"weights": weights, "kv_cache": kv_cache, "kv_cache_size": 32 << 20}
    distance = divergence(*log_probabilities(name, prompt, 100, **settings))
    print(distance)
    assert distance < max_divergence
