"""Medusa and EAGLE-3 against the torch modules that training uses, fed with the states that transformers gives."""

import json
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import random_heads
import tiny_model
from engine_harness import Harness, assert_same_bits, oracle_for
from fp8_checkpoints import configure
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters import tree_drafter
from specfleet_runtime.spec_decode.drafters.heads.ops import DraftVocabSampler
from specfleet_runtime.spec_decode.drafters.interface import ROOT, TargetModel
from specfleet_runtime.spec_decode.drafters.registry import drafter_class
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN
from transformers_reference import load

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 59, 140)]
HOT = SamplingParams(temperature=5.0, seed=4)  # the shared noise decides most tokens, so even random heads are right
FLAGS = [(), ("norm_before_residual", "fc_norm"), ("norm_before_fc", "norm_output")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its width needs padding."""
    return tiny_model.write(tmp_path_factory.mktemp("tiny"), hidden_size=96, num_hidden_layers=6)


@pytest.fixture(scope="module")
def config(tiny):
    return json.loads((tiny / "config.json").read_text())


@pytest.fixture(scope="module")
def plain(tiny):
    return Harness(CpuKernels(1), tiny, (), kv_cache="bf16").generate(PROMPTS, 90, 0, HOT)


def start(tiny, kind, folder, *others, **options):
    return Harness(CpuKernels(1), tiny, [DrafterSettings(kind, str(folder)), *others], kv_cache="bf16", **options)


def drafted(harness, max_tokens=30):
    """For each node that was extended: the committed text, the drafts that led to it, and the drafter's logits."""
    found = []
    grow = tree_drafter.TreeDrafter._add_level
    sample = DraftVocabSampler.sample
    pending = []

    def record_logits(sampler, logits, positions, shifts):
        result = sample(sampler, logits, positions, shifts)
        pending[:] = [(sequence, row.clone()) for (sequence, _), row in zip(positions, sampler.logits, strict=False)]
        return result

    def record_paths(drafter, tree, *rest):
        [request] = tree.requests
        rows = [row for sequence, row in pending if sequence is request.sequence]
        for index, node in enumerate(tree.frontier):
            path = []
            while node != ROOT:
                path = [tree.nodes[node].token, *path]
                node = tree.nodes[node].parent
            found.append((request.sequence.tokens[: request.prefix_len], path, rows[index % len(rows)]))
        return grow(drafter, tree, *rest)

    with (
        mock.patch.object(DraftVocabSampler, "sample", record_logits),
        mock.patch.object(tree_drafter.TreeDrafter, "_add_level", record_paths),
    ):
        harness.generate(PROMPTS, max_tokens, lambda step: 0 if 4 < step < 20 else 4, HOT)
    assert harness.accepted > 10
    assert max(len(path) for _, path, _ in found) >= 2
    return found


def assert_near(ours, theirs):
    """FP8 weights put a few percent of noise on each product."""
    assert (ours - theirs).norm() < 0.15 * theirs.norm()


@torch.no_grad()
def test_medusa_gives_the_logits_of_its_torch_module(tiny, config, tmp_path):
    heads = random_heads.medusa(tmp_path, config, num_blocks=2)
    model = AutoModelForCausalLM.from_pretrained(tiny).float()
    for text, path, logits in drafted(start(tiny, "medusa", tmp_path))[::7]:
        state = model.model(torch.tensor([text[:-1]])).last_hidden_state[0, -1:]
        assert_near(logits[: config["vocab_size"]], heads(state)[len(path), 0])


@torch.no_grad()
@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: "+".join(flags) or "authors")
def test_eagle3_gives_the_logits_of_its_torch_module_down_every_branch(tiny, config, tmp_path, flags):
    layer = random_heads.eagle3(tmp_path, config, 230, **dict.fromkeys(flags, True))
    model = AutoModelForCausalLM.from_pretrained(tiny).float()
    for text, path, logits in drafted(start(tiny, "eagle3", tmp_path))[::7]:
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        aux_hidden_states = torch.cat([states[index][0] for index in (2, 3, 3)], 1)
        embeddings = model.model.embed_tokens(torch.tensor(text[1:] + path))
        assert_near(
            logits[:258][layer.t2d],
            layer(aux_hidden_states, embeddings, len(path) + 1, len(aux_hidden_states) - 1)[-1][0],
        )
        assert logits[:258][~layer.t2d].isneginf().all()


@pytest.mark.parametrize("async_output", [False, True], ids=["sync", "async"])
def test_all_four_types_feed_one_tree_through_swaps_and_shared_prefixes(tiny, config, plain, tmp_path, async_output):
    random_heads.medusa(tmp_path / "medusa", config)
    random_heads.eagle3(tmp_path / "eagle3", config, 258)
    others = DrafterSettings("medusa", str(tmp_path / "medusa")), DrafterSettings("model", str(tiny))
    options = {
        "limits": BatchLimits(30, 3, 24, 9),
        "kv_cache_size": 1_750_000,
        "swap_size": 2 << 20,
        "async_output": async_output,
    }
    harness = start(tiny, "eagle3", tmp_path / "eagle3", *others, DrafterSettings("suffix"), **options)
    assert_same_bits(harness.generate(PROMPTS, 90, lambda step: step // 5 % 6, HOT, tenant="a"), plain)
    again = harness.generate(PROMPTS[2:] * 2, 90, 5, HOT, tenant="a")
    assert_same_bits(again, plain[2:] * 2)
    assert again[1].cached == 128
    assert harness.engine.stats().swaps
    assert harness.accepted > 200


def test_heads_follow_the_accepted_path_when_it_is_a_second_child(tiny, config, plain, tmp_path):
    random_heads.eagle3(tmp_path, config, 258)
    alone = start(tiny, "eagle3", tmp_path)
    beside = start(tiny, "eagle3", tmp_path, oracle_for(PROMPTS, plain))
    caches = []
    for harness, k in ((alone, 0), (beside, 5)):
        harness.generate(PROMPTS[1:2], 90, k, HOT)
        caches.append(harness.engine.runner.swap._cache_tensors[-1][:, 0])
    assert torch.equal(*caches)
    assert caches[0][:, :, -1].any()
    assert beside.accepted > 50


def resave(folder, file, change, into):
    tensors = change(load_file(folder / file))
    (folder / file).unlink()
    (save_file if into.endswith(".safetensors") else torch.save)(tensors, folder / into)


def same_draft_logits(one, other):
    """Which nodes are extended depends a little on timing."""
    ours, theirs = ({(*text, None, *path): logits for text, path, logits in drafted(x)} for x in (one, other))
    common = ours.keys() & theirs.keys()
    return len(common) > 40 and all(torch.equal(ours[key], theirs[key]) for key in common)


def test_medusa_is_read_from_a_whole_pickled_model_that_miscounts_its_heads(tiny, config, tmp_path):
    random_heads.medusa(tmp_path, config)
    expected = start(tiny, "medusa", tmp_path)
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 2}')
    resave(
        tmp_path,
        "medusa_lm_head.safetensors",
        lambda x: {f"medusa_head.{k}": v for k, v in x.items()},
        "pytorch_model.bin",
    )
    assert same_draft_logits(start(tiny, "medusa", tmp_path), expected)


def test_eagle3_is_read_from_the_layout_of_speculators(tiny, config, tmp_path):
    random_heads.eagle3(tmp_path, config, 230, norm_before_residual=True)
    expected = start(tiny, "eagle3", tmp_path)
    flat = json.loads((tmp_path / "config.json").read_text())
    nested = {key: flat.pop(key) for key in ("norm_before_residual", "draft_vocab_size")}
    (tmp_path / "config.json").write_text(json.dumps(nested | {"transformer_layer_config": flat}))
    resave(
        tmp_path,
        "model.safetensors",
        lambda x: {k.replace("midlayer", "layers.0"): v for k, v in x.items()},
        "model.safetensors",
    )
    assert same_draft_logits(start(tiny, "eagle3", tmp_path), expected)


@pytest.mark.parametrize(("stored", "taps"), [([0, 3, 5], (1, 4, 6)), ([4, 1, 2], (2, 3, 5)), ([2, 3, 4], (2, 3, 4))])
def test_eagle3_reads_the_layers_and_flags_in_eagle_config(tiny, config, tmp_path, stored, taps):
    random_heads.eagle3(tmp_path, config, 230, norm_before_fc=True)
    nested = {"eagle_aux_hidden_state_layer_ids": stored, "norm_before_fc": True, "use_aux_hidden_state": True}
    configure(tmp_path, eagle_aux_hidden_state_layer_ids=None, norm_before_fc=None, eagle_config=nested)
    assert load_drafter(tiny, "eagle3", tmp_path).hidden_state_layers == taps


@torch.no_grad()
def test_eagle3_attends_only_to_its_window(tiny, config, tmp_path):
    layer = random_heads.eagle3(tmp_path, config, 230)
    configure(tmp_path, sliding_window=5, layer_types=["sliding_attention"])
    model = AutoModelForCausalLM.from_pretrained(tiny).float()
    first_draft_tokens = [(text, logits) for text, path, logits in drafted(start(tiny, "eagle3", tmp_path)) if not path]
    for text, logits in first_draft_tokens[::5]:
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        aux_hidden_states = torch.cat([states[index][0] for index in (2, 3, 3)], 1)
        embeddings = model.model.embed_tokens(torch.tensor(text[1:]))
        # Rotary scores depend only on distances, so one layer's window is the same as a shorter text.
        assert_near(logits[:258][layer.t2d], layer(aux_hidden_states[-5:], embeddings[-5:])[0][-1])


def load_drafter(tiny, kind, folder):
    model = load(tiny, max_num_tokens=16)
    target = TargetModel(
        Checkpoint(str(tiny)),
        model,
        DeviceTokenBuffer(model.load_config.kernels.device),
        BatchLimits(16, 4, 8, 4),
        "bf16",
    )
    return drafter_class(kind).load(DrafterSettings(kind, str(folder)), target)


@pytest.mark.parametrize(
    ("kind", "changes", "tensor", "cause"),
    [
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, None, "use_aux_hidden_state = False"),
        ("eagle3", {"eagle_config": {"use_last_layernorm": False}}, None, "use_last_layernorm"),
        ("eagle3", {"speculators_model_type": "dflash"}, None, "dflash"),
        ("eagle3", {"logit_scale": 0.5}, None, "logit_scale"),
        ("eagle3", {"quantization_config": {"quant_method": "awq"}}, None, "already quantised"),
        ("eagle3", {}, "fc.bias", "fc.bias"),
        ("eagle3", {}, "input_norm.weight", "input_norm.weight"),
        ("medusa", {"logit_scale": 0.5}, None, "logit_scale"),
        ("medusa", {}, "token_map", "token_map"),
        ("medusa", {}, "0.1.bias", "0.1.bias"),
    ],
)
def test_what_heads_say_and_we_do_not_honour_is_refused_by_name(tiny, config, tmp_path, kind, changes, tensor, cause):
    if kind == "medusa":
        random_heads.medusa(tmp_path, config)
    else:
        random_heads.eagle3(tmp_path, config, 99)
    configure(tmp_path, **changes)
    if tensor:
        [file] = tmp_path.glob("*.safetensors")
        resave(tmp_path, file.name, lambda tensors: tensors | {tensor: torch.ones(96)}, file.name)
    with pytest.raises(StartError, match=cause):
        load_drafter(tiny, kind, tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("medusa", {"hidden_size": 64}, r"0.0.linear.weight has the shape \[64, 64\], but this model needs \[96, 96\]"),
        ("medusa", {"vocab_size": 300}, r"has the shape \[300, 96\], but this model needs \[258, 96\]"),
        ("eagle3", {"hidden_size": 64}, "fc.weight has the shape"),
        ("eagle3", {"vocab_size": 300}, "made for a vocabulary of 300 tokens"),
        ("eagle3", {"num_hidden_layers": 32}, r"reads the layers \[2, 16, 29\], and this model has 6"),
    ],
)
def test_heads_for_another_model_are_refused(tiny, config, tmp_path, kind, changes, cause):
    if kind == "medusa":
        random_heads.medusa(tmp_path, config | changes)
    else:
        random_heads.eagle3(tmp_path, config | changes, 99)
    with pytest.raises(StartError, match=f"cannot be loaded as {kind}: .*{cause}"):
        start(tiny, kind, tmp_path)


def test_a_plain_model_or_a_later_format_is_refused(tiny, config, tmp_path):
    for kind in ("medusa", "eagle3"):
        with pytest.raises(StartError, match=f"cannot be loaded as {kind}"):
            start(tiny, kind, tiny)
    (tmp_path / "config.json").write_text('{"specfleet_format": 2}')
    with pytest.raises(StartError, match="from a later release"):
        start(tiny, "medusa", tmp_path)


def test_a_head_proposes_only_what_top_k_leaves_and_no_bit_changes(tiny, config, tmp_path):
    random_heads.eagle3(tmp_path, config, draft_vocab_size=100)
    harness = start(tiny, "eagle3", tmp_path)
    sampling = SamplingParams(temperature=5.0, seed=4, top_k=NUM_CHILDREN)
    sample = DraftVocabSampler.sample
    checked = []

    def sample_and_check(sampler, draft_logits, positions, shifts):
        logits = draft_logits[: len(positions), : len(sampler._target_ids)]
        likeliest = sampler._target_ids[logits.topk(NUM_CHILDREN).indices]
        tokens, probs = sample(sampler, draft_logits, positions, shifts)
        checked.append(torch.equal(tokens.sort().values.long(), likeliest.sort().values))
        return tokens, probs

    with mock.patch.object(DraftVocabSampler, "sample", sample_and_check):
        outputs = harness.generate(PROMPTS[:2], 12, 3, sampling)
    assert checked and all(checked)
    assert_same_bits(outputs, harness.generate(PROMPTS[:2], 12, 0, sampling))
