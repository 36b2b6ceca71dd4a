"""A whole engine learns a drafter, takes one from elsewhere, and gives it up."""

import functools
import hashlib
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
from transformers import AutoModel

import tiny_model
from engine_harness import Harness, Oracle
from learning_checks import LearningChecks, install, learn_until, learn_while_idle, prompts
from overlap_checks import serve
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_runtime.engine.messages import AddRequest, RuntimeConfig
from specfleet_runtime.runner.startup import resource_limits
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.learning import trainer
from specfleet_runtime.spec_decode.scoring import Draft
from specfleet_runtime.spec_decode.training.recurrent import Chains, RecurrentModule
from specfleet_runtime.spec_decode.training.storage import write_json

MIN_ACCEPTED = 5  # of 256 tokens. A random model is hard to learn, and without a drafter none is accepted.


class TestOnCpu(LearningChecks):
    pass


def accepted_of(harness, seed=7):
    before = harness.accepted
    harness.generate(prompts(seed), 32, k=3)
    return harness.accepted - before


def edited(weights, **changes):
    tensors = safetensors.torch.load(weights)
    for name, change in changes.items():
        tensors[name] = change(tensors.get(name))
    return safetensors.torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None})


def test_an_engine_with_no_drafter_grows_one_and_writes_no_file(kernels, tiny):
    harness = Harness(kernels, tiny, ())
    assert accepted_of(harness) == 0
    assert not harness.engine.learn()

    harness.learning = "train"
    with mock.patch("io.open", wraps=open) as opened, mock.patch("builtins.open", opened):
        learn_until(harness, lambda stats: stats.num_improvements == 2)
    modes = {call.kwargs.get("mode") or [*call.args, "r"][1] for call in opened.call_args_list}
    assert modes <= {"r", "rb"}

    stats = harness.engine.stats().learning
    assert stats.drafter == hashlib.sha256(harness.engine.learner.take_new_weights()).hexdigest()
    assert stats.improvement.acceptance_after > stats.improvement.acceptance_before > 0
    assert stats.improvement.num_tokens == 200
    assert stats.train_seconds > 0
    assert accepted_of(harness) > MIN_ACCEPTED


@pytest.mark.parametrize("overlap", [False, True])
def test_every_node_of_a_tree_is_what_the_head_says_after_its_path(kernels, tiny, learned, overlap):
    harness = Harness(kernels, tiny, (), async_output=overlap, learning="hold", kv_cache="bf16")
    install(harness, learned[1])
    script = {0: [AddRequest(index, tuple(prompt), 40, SamplingParams()) for index, prompt in enumerate(prompts(2, 4))]}
    with mock.patch.object(Draft, "score", autospec=True, side_effect=Draft.score) as score:
        _, num_overlapped = serve(harness, overlap, script, k=3)
    assert harness.accepted > 3
    assert (num_overlapped > 0) == overlap

    model = AutoModel.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    states_of = functools.cache(lambda sequence: model(torch.tensor([sequence.tokens])).last_hidden_state[0])
    tensors = harness.engine.learner._slot.incumbent.tensors
    head = RecurrentModule.from_tensors(harness.engine.learner._slot.config, tensors, kernels.device)
    depths = set()
    for draft in [call.args[0] for call in score.call_args_list]:
        sequence, prefix_len = draft.request.sequence, draft.request.prefix_len
        for path in draft.tree.paths()[1:8]:
            *fed, token = [sequence.tokens[prefix_len - 1], *map(draft.resolve, path)]
            embeddings = model.embed_tokens(torch.tensor(fed)[:, None])
            *_, state = head(Chains(states_of(sequence)[None, prefix_len - 2], list(embeddings), []))
            logits = state[0] @ head.lm_head_weight.T + head.lm_head_bias
            assert logits[head.target_ids == token] > logits.topk(3).values[-1] - 0.2
            depths.add(len(path))
    assert {1, 2} <= depths


def test_holding_keeps_the_drafter_and_forgets_the_traffic_and_off_drops_both(kernels, tiny, learned):
    harness = Harness(kernels, tiny, (), learning="train")
    stats = harness.engine.stats
    install(harness, learned[1])
    assert accepted_of(harness) > MIN_ACCEPTED
    assert (stats().learning.num_samples, stats().learning.reservoir_bytes) == (256, 256 * 64 * 2)

    harness.learning = "hold"
    assert accepted_of(harness) > MIN_ACCEPTED
    assert stats().learning.num_samples == 0
    assert not harness.engine.learn()

    harness.learning = "off"
    assert accepted_of(harness) == 0
    assert stats().learning.drafter == ""


def test_a_head_from_files_is_kept_fitted_and_comes_back_when_learning_ends(kernels, tiny, learned, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(edited(learned[0], target_fingerprint=lambda _: None))
    write_json(tmp_path / "config.json", {})
    harness = Harness(kernels, tiny, [DrafterSettings("recurrent", str(tmp_path))], learning="train")
    as_loaded = accepted_of(harness)

    learn_until(harness, lambda stats: stats.num_improvements == 2, first_seed=5000)
    assert accepted_of(harness) > as_loaded * 1.15 > 0

    harness.learning = "off"
    assert accepted_of(harness) == pytest.approx(as_loaded, abs=4)


def test_the_vocabulary_follows_the_traffic(kernels, tiny, monkeypatch):
    monkeypatch.setattr(trainer, "VOCABULARY_STEP", 4)
    harness = Harness(kernels, tiny, (), learning="train")
    vocabularies = []
    with mock.patch.object(RecurrentConfig, "find_fault", autospec=True, return_value=None) as check_candidate:
        for token in (200, 100, 100):
            harness.generate(prompts(token), 32, k=3, sampling=SamplingParams(logit_bias=((token, 100.0),)))
            learn_while_idle(harness)
            _, tensors = check_candidate.call_args.args
            vocabularies.append(tensors["target_ids"][tensors["lm_head_bias"] > -100].tolist())
    assert vocabularies[0] == [200, 0, 1, 2]
    assert vocabularies[-1] == [100, 200, 0, 1]


def test_a_request_that_is_left_out_is_drafted_for_and_never_recorded(kernels, tiny, learned):
    harness = Harness(kernels, tiny, (), learning="train")
    engine = harness.engine
    install(harness, learned[1])
    for index, prompt in enumerate(prompts(3)):
        engine.handle(AddRequest(index, tuple(prompt), 32, SamplingParams(), may_learn=False))
    while not engine.is_idle:
        engine.step()
    assert harness.accepted > MIN_ACCEPTED
    assert engine.stats().learning.num_samples == 0


def test_a_candidate_that_is_worse_than_the_engines_own_drafters_never_takes_over(kernels, tiny):
    oracle = Oracle()
    oracle.nodes_for = lambda request: [
        node._replace(acceptance_prob=0.9) for node in Oracle.nodes_for(oracle, request)[1:2]
    ]
    batch = [prompt for seed in range(1000, 1006) for prompt in prompts(seed)]
    outputs = Harness(kernels, tiny, ()).generate(batch, 32, k=0)
    oracle.texts = [prompt + output.tokens for prompt, output in zip(batch, outputs, strict=True)]

    harness = Harness(kernels, tiny, [oracle], learning="train")
    learn_until(harness, lambda stats: stats.num_candidates == 3)
    assert harness.engine.stats().learning.num_improvements == 0
    assert harness.engine.learner.take_new_weights() is None


def test_a_candidate_is_scored_only_on_requests_that_began_after_it_was_taken(kernels, tiny):
    harness = Harness(kernels, tiny, (), learning="train")
    harness.generate(prompts(1, count=24), 32, k=3)
    learn_while_idle(harness)
    assert harness.engine.stats().learning.num_candidates == 0

    harness.generate(prompts(2, count=12), 32, k=3)
    learn_while_idle(harness)
    assert harness.engine.stats().learning.num_candidates == 1


def test_a_candidate_is_scored_with_the_noise_that_sampled_requests_had(kernels, tiny):
    """This model's probabilities are nearly even, so its likeliest token is right about once in a hundred."""
    harness = Harness(kernels, tiny, (), learning="train")
    for seed in range(2):
        samplings = [SamplingParams(temperature=1.0, seed=8 * seed + index) for index in range(8)]
        harness.generate(prompts(seed), 32, k=3, sampling=samplings)
        learn_while_idle(harness)
    scored = harness.engine.stats().learning.improvement.acceptance_after
    assert scored > 0.15

    probes = harness.engine.stats().probes
    count, matched = probes.count, probes.matched
    harness.generate(prompts(2), 32, k=3, sampling=[replace(sampling, choice_index=1) for sampling in samplings])
    assert (probes.matched - matched) / (probes.count - count) == pytest.approx(scored, abs=0.2)


def test_a_winner_gives_way_again_if_it_is_worse_on_the_traffic_that_follows(kernels, tiny, learned):
    """For a while the traffic is forced to one token, and the winner is a head that drafts only that."""
    harness = Harness(kernels, tiny, (), learning="train")
    stats = harness.engine.stats().learning
    install(harness, learned[1])
    first_digest = stats.drafter

    fad = safetensors.torch.load(learned[1])
    del fad["target_fingerprint"]
    token = int(fad["target_ids"][fad["lm_head_bias"].argmin()])
    fad["lm_head_bias"][fad["lm_head_bias"].argmin()] = 1000

    def export_the_fad(_):
        yield
        return fad

    with mock.patch.object(trainer.OnlineTrainer, "export", export_the_fad):
        for seed in range(2):
            harness.generate(prompts(seed), 32, k=3, sampling=SamplingParams(logit_bias=((token, 100.0),)))
            learn_while_idle(harness)
        assert stats.improvement.acceptance_after == 1
        assert stats.drafter != first_digest
        learn_until(harness, lambda stats: stats.num_candidates == 2)

    assert (stats.num_improvements, stats.num_reverts, stats.drafter) == (1, 1, first_digest)
    assert harness.engine.learner.take_new_weights() == learned[1]
    assert accepted_of(harness) > MIN_ACCEPTED


def test_a_bad_drafter_is_rejected_with_its_cause_and_the_one_in_use_stays(kernels, tiny, learned):
    good = learned[1]
    causes = {
        b"not a drafter": "damaged",
        good[:-10]: "damaged",
        edited(good, target_fingerprint=torch.zeros_like): "another model",
        edited(good, target_fingerprint=lambda _: None): "another model",
        edited(good, lm_head_bias=lambda _: None): "lack lm_head_bias",
        edited(good, extra=lambda _: torch.zeros(1)): "unknown tensor 'extra'",
        edited(good, lm_head_bias=lambda bias: bias[1:].clone()): "has the shape",
        edited(good, lm_head_bias=torch.Tensor.float): "is stored as torch.float32",
        edited(good, lm_head_bias=lambda bias: bias * torch.nan): "not finite",
        edited(good, target_ids=lambda ids: ids + 1): "outside the vocabulary",
        edited(good, **{"token_scaler.scales": torch.zeros_like}): "not above 0",
    }
    harness = Harness(kernels, tiny, (), learning="hold")
    stats = harness.engine.stats().learning
    install(harness, good)
    for weights, cause in causes.items():
        install(harness, weights)
        assert stats.rejected == hashlib.sha256(weights).hexdigest()
        assert cause in stats.rejection
        assert stats.drafter == hashlib.sha256(good).hexdigest()
    assert accepted_of(harness) > MIN_ACCEPTED


def test_a_drafter_whose_products_overflow_changes_no_output(kernels, tiny, learned):
    harness = Harness(kernels, tiny, (), learning="hold")
    samplings = [SamplingParams(), SamplingParams(temperature=0.9, top_k=5, seed=1)]
    expected = harness.generate(prompts(1, count=2), 16, k=3, sampling=samplings)
    install(harness, edited(learned[1], lm_head_weight=lambda weight: weight.sign() * 3e38))
    assert harness.engine.stats().learning.drafter
    outputs = harness.generate(prompts(1, count=2), 16, k=3, sampling=samplings)
    assert all(output.same_bits(other) for output, other in zip(outputs, expected, strict=True))


def test_a_drafter_suits_its_model_in_any_precision_and_no_other_model(kernels, tiny, learned, tmp_path):
    quantized = Harness(kernels, tiny, (), learning="hold", weights="fp8")
    install(quantized, learned[1])
    assert accepted_of(quantized) > MIN_ACCEPTED

    other = Harness(kernels, tiny_model.write(tmp_path, edit=tiny_model.perturb_vectors), (), learning="hold")
    install(other, learned[1])
    assert "another model" in other.engine.stats().learning.rejection


def test_serving_goes_on_if_the_models_files_go_away(kernels, tiny, tmp_path):
    harness = Harness(kernels, shutil.copytree(tiny, tmp_path / "model"), (), learning="train")
    (tmp_path / "model" / "model.safetensors").unlink()
    expected = harness.generate(prompts(1), 32, k=3)
    learn_while_idle(harness)

    assert harness.generate(prompts(1), 32, k=3)[0].same_bits(expected[0])
    stats = harness.engine.stats().learning
    assert (stats.mode, stats.num_samples) == ("off", 0)
    assert "FileNotFoundError" in stats.refusal


def test_the_cache_leaves_room_for_learning_and_an_engine_without_room_refuses_to_learn(kernels, tiny):
    with mock.patch.object(resource_limits, "free_memory", return_value=200 << 20):
        with pytest.raises(StartError, match="does not fit"):
            Harness(kernels, tiny, (), learning="train")
        engine = Harness(kernels, tiny, ()).engine
    engine.handle(RuntimeConfig(3, 0.0, learning="train"))
    assert not engine.learn()
    assert engine.stats().learning.mode == "off"
    assert "give it more memory" in engine.stats().learning.refusal


def test_several_ranks_cannot_be_started_to_learn(kernels, tiny):
    with pytest.raises(StartError, match="several ranks cannot learn"):
        Harness(kernels, tiny, (), learning="train", tensor_parallel=2)
