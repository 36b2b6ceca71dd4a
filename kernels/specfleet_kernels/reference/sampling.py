"""Logits processing, logprobs and sampling."""

import torch
from torch import Tensor

from specfleet_kernels import noise
from specfleet_kernels.interface import (
    LogitsRules,
    LogprobBuffers,
    SamplingMetadata,
)


class SamplingOps:
    def process_logits(self, logits: Tensor, vocab_size: int, rules: LogitsRules, out: Tensor) -> None:
        token_ids = torch.arange(vocab_size)
        for row, x in enumerate(logits[:, :vocab_size]):
            if rules.penalty_index[row] >= 0:
                x = _apply_bias_and_penalties(x, rules, row)

            mask_index = rules.grammar_mask_index[row]
            if mask_index >= 0:
                allowed = (rules.grammar_masks[mask_index, token_ids // 32] >> (token_ids % 32)) & 1
                x = x.masked_fill(allowed == 0, -torch.inf)

            cutoff = x.max() - rules.max_logit_gaps[row]
            top_k = int(rules.top_ks[row])
            if 0 < top_k < vocab_size:
                cutoff = torch.maximum(cutoff, x.topk(top_k).values[-1])
            out[row, :vocab_size] = x.masked_fill(x < cutoff, -torch.inf)

    def compute_logprobs(self, logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers) -> None:
        for row, num_top in enumerate(buffers.num_top_logprobs):
            if num_top < 0:
                continue
            logprobs = logits[row, :vocab_size].log_softmax(0)
            scored_id = sampled_ids[row] if buffers.scored_ids[row] < 0 else buffers.scored_ids[row]
            ordered_ids = logits[row, :vocab_size].argsort(descending=True, stable=True)
            if buffers.scored_ids[row] >= 0:
                buffers.ranks[row] = 1 + (ordered_ids == scored_id).nonzero()[0, 0]
            top_ids = (ordered_ids if buffers.listed_ids[row, 0] < 0 else buffers.listed_ids[row])[:num_top]
            buffers.top_ids[row, :num_top] = top_ids
            buffers.logprobs[row, 0] = logprobs[scored_id]
            buffers.logprobs[row, 1 : 1 + num_top] = logprobs[top_ids]

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        """Gumbel-max: a token's score is its logit over the temperature plus its noise, and the best score wins.

        Ties go to the lowest id. The first choice is made within the nucleus: the tokens for which the strictly
        likelier ones hold less than `top_p` of the probability. Further choices are the best of all the other tokens,
        and `probs` is a softmax over all the scores.
        """
        for row, (temperature, top_p) in enumerate(zip(sampling.temperatures, sampling.top_ps, strict=True)):
            scores = nucleus_scores = logits[row, :vocab_size]
            if temperature > 0:
                scaled = (scores - scores.max()) / temperature
                scores = nucleus_scores = scaled + noise.gumbel(sampling.noise_keys[row, None], vocab_size)[0]
                if top_p < 1:
                    nucleus_scores = scores.masked_fill(scaled < _nucleus_cutoff(scaled, top_p), -torch.inf)

            chosen = [int(nucleus_scores.argmax())]
            while len(chosen) < token_ids.shape[1]:
                remaining = scores.index_fill(0, torch.tensor(chosen), -torch.inf)
                chosen.append(int(remaining.argmax()))
            token_ids[row] = torch.tensor(chosen)
            if probs is not None:
                probs[row] = scores.softmax(0)[chosen]


def _apply_bias_and_penalties(x: Tensor, rules: LogitsRules, row: int) -> Tensor:
    vocab_size = len(x)
    index = rules.penalty_index[row]
    repetition, frequency, presence = rules.penalties[row]
    draft_counts = (torch.arange(vocab_size) == rules.draft_tokens[row, :, None]).sum(0)
    packed_counts = rules.token_counts[index, :vocab_size] + 2 * draft_counts
    output_counts = packed_counts >> 1

    x = x + rules.logit_biases[index, :vocab_size]
    x = torch.where(packed_counts > 0, torch.where(x > 0, x / repetition, x * repetition), x)
    return x - frequency * output_counts - presence * (output_counts > 0)


def _nucleus_cutoff(scaled_logits: Tensor, top_p: Tensor) -> Tensor:
    """The lowest scaled logit in the nucleus."""
    ordered = scaled_logits.sort(descending=True).values
    probs = ordered.double().softmax(0)
    mass_before = probs.cumsum(0) - probs
    return ordered[mass_before < top_p][-1]
