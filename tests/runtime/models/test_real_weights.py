"""Families on their real weights, against transformers in FP32."""

import pytest
from transformers import AutoTokenizer

from transformers_reference import divergence, log_probabilities


@pytest.mark.hub
@pytest.mark.slow  # it downloads 2.7 GB
@pytest.mark.parametrize(
    ("weights", "kv_cache", "max_divergence"), [("checkpoint", "bf16", 3e-3), ("fp8", "fp8", 0.03)]
)
def test_granite_matches_transformers(weights, kv_cache, max_divergence):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    chat = [{"role": "user", "content": "How does a lighthouse work?"}]
    template = AutoTokenizer.from_pretrained(name).apply_chat_template
    prompt = template(chat, add_generation_prompt=True)["input_ids"]
    settings = {"weights": weights, "kv_cache": kv_cache, "kv_cache_size": 32 << 20}
    distance = divergence(*log_probabilities(name, prompt, 100, **settings))
    print(distance)
    assert distance < max_divergence
