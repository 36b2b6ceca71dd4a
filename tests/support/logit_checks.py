"""What every back end's logits kernels must do. Subclass `LogitChecks` beside a `kernels` fixture."""

import math

import pytest
import torch

from kernel_checks import REFERENCE, normal
from specfleet_kernels.interface import MAX_LOGPROBS, MAX_SPAN_ROWS, LogitsRules, LogprobBuffers

VOCAB = 4096 + 37
WIDTH = 4096 + 64


def logits_with_ties(rows):
    logits = (normal(rows, WIDTH) * 64).round() / 16
    logits[:, VOCAB:] = 99
    return logits


def run_process_logits(kernels, logits, **fields):
    rows = len(logits)
    neutral = {
        "grammar_mask_index": torch.full((rows,), -1),
        "grammar_masks": torch.zeros(1, WIDTH // 32, dtype=torch.int32),
        "penalty_index": torch.full((rows,), -1),
        "logit_biases": torch.zeros(1, WIDTH),
        "token_counts": torch.zeros(1, WIDTH, dtype=torch.int32),
        "draft_tokens": torch.full((rows, MAX_SPAN_ROWS), WIDTH),
        "penalties": torch.tensor([[1.0, 0, 0]] * rows),
        "top_ks": torch.zeros(rows, dtype=torch.int32),
        "max_logit_gaps": torch.full((rows,), math.inf),
    }
    given = {name: torch.as_tensor(value) for name, value in (neutral | fields).items()}
    rules = LogitsRules(
        **{name: (x if x.is_floating_point() else x.int()).to(kernels.device) for name, x in given.items()}
    )
    out = torch.zeros_like(logits, device=kernels.device)
    kernels.process_logits(logits.to(kernels.device), VOCAB, rules, out)
    return out[:, :VOCAB].cpu()


def run_compute_logprobs(kernels, logits, sampled_ids, num_top, given, listed=()):
    sampled_ids, num_top, given = (
        torch.tensor(x, dtype=torch.int32, device=kernels.device) for x in (sampled_ids, num_top, given)
    )
    ids = torch.zeros(len(logits), MAX_LOGPROBS, dtype=torch.int32, device=kernels.device)
    values = torch.zeros(len(logits), 1 + MAX_LOGPROBS, device=kernels.device)
    listed_ids = torch.full_like(ids, -1)
    listed_ids[0, : len(listed)] = torch.tensor(listed)
    ranks = torch.zeros_like(given)
    buffers = LogprobBuffers(num_top, given, listed_ids, ids, values, ranks)
    kernels.compute_logprobs(logits.to(kernels.device), VOCAB, sampled_ids, buffers)
    return ids.cpu(), values.cpu(), ranks.cpu()


class LogitChecks:
    def test_a_row_with_no_rules_keeps_its_bits(self, kernels):
        logits = normal(2, WIDTH)
        assert torch.equal(run_process_logits(kernels, logits, penalty_index=[-1, 0]), logits[:, :VOCAB])

    def test_every_rule_at_once_gives_the_bits_of_the_reference(self, kernels):
        random = torch.Generator().manual_seed(0)
        draft_tokens = torch.full((4, MAX_SPAN_ROWS), WIDTH)
        draft_tokens[:, :6] = torch.tensor([0, 15, 15, 16, VOCAB - 1, 31])
        fields = {
            "grammar_mask_index": [1, -1, 0, -1],
            "grammar_masks": torch.randint(-(2**31), 2**31, (2, WIDTH // 32), generator=random),
            "penalty_index": [2, 0, -1, 1],
            "logit_biases": normal(3, WIDTH, seed=1),
            "token_counts": torch.randint(0, 6, (3, WIDTH), generator=random),
            "draft_tokens": draft_tokens,
            "penalties": [[1.3, 0.2, -0.4], [0.7, -0.1, 0.3], [2.0, 2.0, 2.0], [1.1, 0.5, 0.0]],
            "top_ks": [0, 0, 40, 900],
            "max_logit_gaps": [math.inf, math.inf, 3.0, 30.0],
        }
        logits = logits_with_ties(4)
        assert torch.equal(
            run_process_logits(kernels, logits, **fields), run_process_logits(REFERENCE, logits, **fields)
        )

    @pytest.mark.parametrize("top_k", [1, 2, 20, VOCAB - 1, VOCAB + 5])
    def test_top_k_keeps_ties_and_copes_with_few_finite_logits(self, kernels, top_k):
        logits = logits_with_ties(4)
        logits[1] = 0.5
        logits[2, 3:] = -math.inf
        logits[3] = normal(WIDTH)
        processed = run_process_logits(kernels, logits, top_ks=[top_k] * 4)
        assert torch.equal(processed, run_process_logits(REFERENCE, logits, top_ks=[top_k] * 4))
        assert processed.isfinite().sum(1)[1:].tolist() == [VOCAB, min(top_k, 3), min(top_k, VOCAB)]

    def test_top_k_terminates_on_nan_and_infinite_logits(self, kernels):
        logits = torch.tensor([math.nan, math.inf, -math.inf, 3e38])[:, None].repeat(1, WIDTH)
        logits[:, ::7] = normal(WIDTH)[::7]
        processed = run_process_logits(kernels, logits, top_ks=[5] * 4)
        assert (processed[:, ::7] > -math.inf).sum(1).tolist() == [5, 0, 5, 0]

    def test_logprobs_match_the_reference_and_keep_their_bits_alone(self, kernels):
        logits = logits_with_ties(4)
        asked = ([5, VOCAB - 1, 7, 9], [MAX_LOGPROBS, 0, -1, 3], [-1, -1, -1, 4100])
        ids, values, ranks = run_compute_logprobs(kernels, logits, *asked)
        torch.testing.assert_close((ids, values, ranks), run_compute_logprobs(REFERENCE, logits, *asked))
        assert torch.equal(run_compute_logprobs(kernels, logits[3:], *(x[3:] for x in asked))[1], values[3:])

    def test_a_given_tokens_rank_is_its_place_among_the_likeliest_even_in_a_tie(self, kernels):
        logits = logits_with_ties(1).repeat(4, 1)
        ordered_ids = logits[0, :VOCAB].argsort(descending=True, stable=True)
        places = [0, 700, 701, VOCAB - 1]
        assert logits[0, ordered_ids[700]] == logits[0, ordered_ids[701]]
        *_, ranks = run_compute_logprobs(kernels, logits, [0] * 4, [0] * 4, ordered_ids[places].tolist())
        assert ranks.tolist() == [place + 1 for place in places]

    def test_listed_tokens_take_the_place_of_the_likeliest_with_the_same_bits(self, kernels):
        logits = logits_with_ties(1).repeat(2, 1)
        likeliest = int(logits[0, :VOCAB].argmax())
        listed = [VOCAB - 1, likeliest, 0]
        ids, values, _ = run_compute_logprobs(kernels, logits, [0, 0], [3, 1], [-1, -1], listed)
        assert ids[0, :3].tolist() == listed and ids[1, 0] == likeliest
        assert values[0, 2] == values[1, 1] and values[0, 3] == values[1, 0]
        torch.testing.assert_close(values[0, 1:4], logits[0, :VOCAB].log_softmax(0)[listed])

    def test_a_bias_of_minus_infinity_survives_every_penalty(self, kernels):
        biases = torch.full((1, WIDTH), -math.inf)
        biases[0, [3, VOCAB - 1]] = 0
        fields = {"logit_biases": biases, "token_counts": torch.full((1, WIDTH), 3), "penalties": [[0.01, -2.0, -2.0]]}
        (processed,) = run_process_logits(kernels, normal(1, WIDTH), penalty_index=[0], top_ks=[5], **fields)
        assert (processed != -math.inf).nonzero()[:, 0].tolist() == [3, VOCAB - 1]
