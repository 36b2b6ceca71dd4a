"""Engines with one fingerprint can go on with each other's outputs, to the bit."""

import random
import shutil

import torch

import tiny_model
from engine_harness import Harness, oracle_for
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.sampling.params import SamplingParams

PENALISED = SamplingParams(temperature=0.9, seed=3, frequency_penalty=0.6, repetition_penalty=1.3, min_tokens=50)


def fingerprint(model, **settings):
    return Harness(CpuKernels(1), model, warm=False, **settings).engine.info.fingerprint


def test_the_fingerprint_follows_the_weights_and_the_precision_and_not_the_folder_or_the_batch(tiny, tmp_path):
    own = fingerprint(tiny)
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert fingerprint(copy, drafters=(), max_num_seqs=2, kv_cache_size=2 << 20, k=1) == own

    tuned = tiny_model.write(tmp_path / "tuned", edit=lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(2))
    others = [fingerprint(tuned), fingerprint(tiny, weights="fp8"), fingerprint(tiny, kv_cache="bf16")]
    assert len({own, *others}) == 4


def test_an_output_that_another_engine_began_goes_on_with_the_same_logits(tiny):
    prompt = random.Random(0).choices(range(256), k=40)
    [whole] = Harness(CpuKernels(1), tiny, drafters=()).generate([prompt], 100, k=0, sampling=PENALISED)

    cuts = [1, 23, 24, 25, 70, 99]
    other = Harness(CpuKernels(2), tiny, drafters=[oracle_for([prompt], [whole])])
    begun = [whole.tokens[:cut] for cut in cuts]
    rests = other.generate([prompt] * len(cuts), 100, k=5, sampling=PENALISED, begun=begun)
    assert other.accepted > 100
    for cut, rest in zip(cuts, rests, strict=True):
        assert rest.tokens == whole.tokens[cut:]
        assert torch.equal(torch.stack(rest.logits), torch.stack(whole.logits[cut:]))
