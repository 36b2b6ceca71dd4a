"""A tiny model through the whole engine on the Triton kernels."""

import random
from unittest import mock

import torch

import tiny_model
from engine_harness import GREEDY, Harness, Oracle
from random_dflash import RandomDflash
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.reference import ReferenceKernels
from specfleet_runtime.engine.messages import AddRequest
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.prober import Prober

SEEDED = SamplingParams(temperature=0.8, top_p=0.9, seed=11)


def start(kernels, model, drafters, **settings):
    """A GPU captures every bucket first, as it does in service; the interpreter cannot afford to."""
    return Harness(kernels, model, drafters, warm=kernels.device.type == "cuda", **settings)


def test_logit_bits_are_the_same_at_every_k_when_second_children_are_accepted_across_a_page(kernels, tiny):
    prompt = random.Random(0).choices(range(256), k=61)
    oracle = Oracle()
    harness = start(kernels, tiny, [oracle], weights="fp8")
    [plain] = harness.generate([prompt], 7, 0, SEEDED)
    oracle.texts = [prompt + plain.tokens]
    for k in (1, 3, 5):
        assert harness.generate([prompt], 7, k, SEEDED)[0].same_bits(plain)
        assert harness.engine.stats().accepted_by_depth[k - 1] > 0


def test_fp8_activations_keep_their_logit_bits_with_drafts_and_however_they_are_rounded(kernels, tmp_path):
    """The prompt is rounded by a kernel of its own the first time. In chunks, each product rounds it in its loop."""
    model = tiny_model.write(tmp_path, num_hidden_layers=1)
    prompt = list(range(17))
    settings = {"weights": "fp8", "activations": "fp8"}
    [plain] = start(kernels, model, [], **settings).generate([prompt], 4, 0, SEEDED)

    oracle = Oracle()
    oracle.texts = [prompt + plain.tokens]
    limits = BatchLimits(max_num_tokens=16, max_num_seqs=1, max_num_logits=16, max_mixed_prefill_tokens=16)
    harness = start(kernels, model, [oracle], limits=limits, **settings)
    assert harness.generate([prompt], 4, 3, SEEDED)[0].same_bits(plain)
    assert harness.accepted > 0


def test_a_mixture_of_experts_has_the_same_bits_with_drafts_and_follows_the_reference(kernels, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = tiny_model.write(tmp_path, family="qwen3_moe", **sizes)
    prompt = [7, 8, 9]
    oracle = Oracle()
    harness = start(kernels, model, [oracle], weights="fp8")
    [plain] = harness.generate([prompt], 4, 0, GREEDY)
    oracle.texts = [prompt + plain.tokens]
    assert harness.generate([prompt], 4, 3, GREEDY)[0].same_bits(plain)
    assert harness.accepted > 0

    [expected] = start(ReferenceKernels(), model, [], weights="fp8").generate([prompt], 1, 0, GREEDY)
    torch.testing.assert_close(plain.logits[0], expected.logits[0], rtol=0, atol=0.06)


def test_a_batch_with_a_draft_model_has_the_bits_of_plain_decoding_and_follows_the_reference(kernels, tiny):
    prompts = [[7, 8, 9], [200]]
    harness = start(kernels, tiny, [DrafterSettings("model", str(tiny))], kv_cache="bf16", async_output=True)
    plain = [harness.generate([prompt], 4, 0, GREEDY)[0] for prompt in prompts]
    drafted = harness.generate(prompts, 4, 3, GREEDY)
    assert all(output.same_bits(alone) for output, alone in zip(drafted, plain, strict=True))
    assert harness.accepted > 0
    expected = start(ReferenceKernels(), tiny, [], kv_cache="bf16").generate(prompts, 1, 0, GREEDY)
    for output, reference in zip(plain, expected, strict=True):
        torch.testing.assert_close(output.logits[0], reference.logits[0], rtol=0, atol=0.03)


def test_a_dflash_block_across_a_page_sees_its_later_rows_as_in_the_reference(kernels, tiny, tmp_path):
    config = tiny_model.CONFIG
    head = RandomDflash(config["hidden_size"], config["vocab_size"], target_layer_ids=(0, 1), windows=(None,))
    prompt = random.Random(0).choices(range(256), k=62)

    def first_block_logits(backend, is_causal=False):
        folder = head.write_as_authors(tmp_path / str(is_causal), config["num_hidden_layers"], is_causal=is_causal)
        drafter = DrafterSettings("dflash", str(folder))
        engine = start(backend, tiny, [drafter], kv_cache="bf16", force_k=True, k=4).engine
        engine.runner.overlap.enabled = False
        engine.handle(AddRequest(0, tuple(prompt), 8, GREEDY))
        engine.step()
        engine.step()
        assert engine.stats().draft_tokens == 4
        return engine.runner._speculator._drafters[0]._block_runner.logits[:5, : config["vocab_size"]].cpu()

    with mock.patch.object(Prober, "sample_positions"):  # A probe would run a longer block.
        logits = first_block_logits(kernels)
        expected = first_block_logits(ReferenceKernels())
        causal = first_block_logits(ReferenceKernels(), is_causal=True)
    assert (logits - expected).norm() < 0.25 * (causal - expected).norm()
