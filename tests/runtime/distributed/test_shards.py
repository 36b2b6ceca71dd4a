"""Each family's shards against the whole model. Threads stand in for the ranks, which makes eight of them cheap."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import tiny_model
from specfleet_kernels.cpu import all_gather
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.layers import all_reduce
from specfleet_runtime.layers.attention import Attention
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.config import Shard
from thread_ranks import ThreadCommunicator, read_sharded
from transformers_reference import divergence, load, read_with

TOKENS = random.Random(0).choices(range(256), k=100)
ODD = {"hidden_size": 48, "intermediate_size": 100, "head_dim": 12, "num_attention_heads": 9, "num_key_value_heads": 3}
EIGHT = {"intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.6, "logits_scaling": 0.5, "attention_multiplier": 0.2}
CASES = {
    "llama-fewer-kv-heads-than-ranks": (8, "llama", EIGHT),
    "qwen2-uneven-kv-heads": (2, "qwen2", ODD),
    "qwen3-uneven-copies": (4, "qwen3", ODD | {"tie_word_embeddings": True}),
    "mixtral": (8, "mixtral", EIGHT | EXPERTS),
    "granite": (2, "granitemoe", ODD | EXPERTS | GRANITE),
}
forward_sharded = partial(read_sharded, tokens=TOKENS)


@pytest.mark.parametrize("case", CASES)
def test_the_ranks_together_match_the_whole_model(tmp_path, case):
    ranks, family, config = CASES[case]
    whole = read_with(
        load(tiny_model.write(tmp_path, family=family, edit=tiny_model.perturb_vectors, **config)), TOKENS
    )
    errors = (forward_sharded(tmp_path, ranks) - whole).abs().amax(1)
    assert errors.quantile(0.95 if "num_local_experts" in config else 1.0) < 0.03  # a near tie may change an expert
    assert divergence(forward_sharded(tmp_path, ranks, fp8=True, fp8_cache=True), whole) < 0.02


@pytest.mark.parametrize("num_ranks", [3, 8])
def test_logits_have_the_same_bits_whether_sums_are_gathered_or_sliced(tmp_path, monkeypatch, num_ranks):
    tiny_model.write(tmp_path, **EIGHT)
    with mock.patch.object(ThreadCommunicator, "all_to_all", side_effect=AssertionError):
        gathered = forward_sharded(tmp_path, num_ranks)

    monkeypatch.setattr(all_reduce, "MIN_SAVED_BYTES", 0)
    with mock.patch.object(
        ThreadCommunicator, "all_to_all", autospec=True, side_effect=ThreadCommunicator.all_to_all
    ) as spy:
        assert torch.equal(forward_sharded(tmp_path, num_ranks), gathered)
    assert spy.called


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("stage", range(3))
def test_a_stage_fetches_only_the_files_that_hold_its_tensors(tmp_path, monkeypatch, stage, tied):
    tiny_model.write(tmp_path, num_hidden_layers=6, shard_size="60KB", tie_word_embeddings=tied)
    fetch = hub.fetch
    away = tmp_path / "hub"
    away.mkdir()
    files = [file.rename(away / file.name) for file in list(tmp_path.glob("*.safetensors"))]

    def download(name, revision, weights, patterns=()):
        for file in (file for pattern in patterns for file in away.glob(pattern)):
            file.rename(tmp_path / file.name)
        return fetch(name, revision, weights)

    monkeypatch.setattr(hub, "fetch", download)
    assert len(load(tmp_path, shard=Shard(pp_rank=stage, pp_size=3, communicator=mock.Mock())).layer_indices) == 2
    assert sum(file.exists() for file in files) > len(files) / 2


def test_each_rank_fits_its_fp8_keys(tmp_path, monkeypatch):
    def bias_keys(model):
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[:] = 30 * torch.randn_like(layer.self_attn.k_proj.bias).sign()

    tiny_model.write(tmp_path, family="qwen2", edit=bias_keys, num_attention_heads=4, num_key_value_heads=2)
    wide = read_with(load(tmp_path), TOKENS)
    fitted = divergence(forward_sharded(tmp_path, 2, fp8_cache=True), wide)
    assert fitted < 2e-3
    monkeypatch.setattr(Attention, "calibrate", lambda *_: None)
    assert divergence(forward_sharded(tmp_path, 2, fp8_cache=True), wide) > 10 * fitted


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (7, all_gather.BUFFER_FLOATS // 2 + 192)])
def test_shared_memory_hands_every_rank_every_part_in_every_round(rows, width):
    shared = torch.zeros(3, all_gather.FLOATS_PER_RANK)
    parts = torch.randn(20, 3, rows, width)  # [round, rank, row, column]
    expected = parts.transpose(1, 2).clone()
    outs = torch.zeros(3, 20, rows, 3, width)
    all_gather.all_gather_kernel.compile()  # compiled once, and not by each thread

    def work(rank):
        kernels = CpuKernels(1)

        def gather_every_round():
            for round_parts, out in zip(parts, outs[rank], strict=True):
                kernels.all_gather(round_parts[rank], out, shared, rank)

        replay = kernels.capture(gather_every_round)
        replay()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert all(torch.equal(out, expected) for out in outs) and not parts.any()
