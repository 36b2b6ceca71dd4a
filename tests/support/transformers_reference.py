"""Compares our log-probabilities with those of Hugging Face transformers in FP32."""

import torch
from transformers import AutoModelForCausalLM

from accuracy import CHUNK, predict
from engine_harness import Harness
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.models import registry


def expected_for(model, tokens):
    """The reference's log-probabilities after each token."""
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def log_probabilities(model, prompt, count, **settings):
    """Generates `count` tokens with the engine. Returns our log-probabilities for them, and the reference's."""
    (output,) = Harness(CpuKernels(2), model, **settings).generate([prompt], count, k=3)
    ours = torch.stack(output.logits).log_softmax(-1)
    expected = expected_for(model, prompt + output.tokens)[len(prompt) - 1 : -1]
    return ours, expected


def load(folder, fp8=False, threads=2, max_num_tokens=CHUNK, weight_format=BF16, **options):
    load_config = LoadConfig(CpuKernels(threads), FP8 if fp8 else weight_format, max_num_tokens, **options)
    return registry.load(Checkpoint(str(folder)), load_config)


def read_with(model, tokens, fp8_cache=False):
    """Our log-probabilities after each token, from a model that `load` returned."""
    chunks = predict(model, tokens, "fp8" if fp8_cache else "bf16")
    return torch.cat([logits[:, : model.vocab_size].log_softmax(-1) for logits in chunks])


def divergence(ours, expected):
    """The mean KL divergence of our distributions from the expected ones."""
    return (expected.exp() * (expected - ours)).sum(-1).mean()
