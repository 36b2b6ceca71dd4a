"""The tokens that `allowed_token_ids` and `bad_words` rule out.

Most are ruled out at every position. They get a bias of minus infinity, once, and cost a step nothing more. The last
token of a longer bad word is ruled out only after its other tokens, so the host has to see the output to mask it.
"""

from collections import defaultdict

import numpy as np

from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.tree import DraftTree


def always_banned(sampling: SamplingParams, logits_width: int) -> np.ndarray:
    """Returns a bool for each token id."""
    is_banned = np.full(logits_width, sampling.allowed_token_ids is not None)
    is_banned[list(sampling.allowed_token_ids or ())] = False
    is_banned[[word[0] for word in sampling.bad_words_token_ids if len(word) == 1]] = True
    return is_banned


class TokenFilter:
    """Serves a sequence whose masks are made on the host."""

    def __init__(self, sampling: SamplingParams, logits_width: int) -> None:
        # These are laid out as a grammar's mask is.
        self.allowed_bits = np.packbits(~always_banned(sampling, logits_width), bitorder="little").view(np.int32)
        self._endings_by_prefix: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in sampling.bad_words_token_ids:
            if len(word) > 1:
                self._endings_by_prefix[word[:-1]].add(word[-1])
        self._prefix_lengths = set(map(len, self._endings_by_prefix))

    def bad_endings(self, sequence: Sequence, tree: DraftTree) -> list[set[int]]:
        """For each node, the tokens that would complete a bad word. As in vLLM, none begins in the prompt."""
        start = max(len(sequence.tokens) - max(self._prefix_lengths, default=0), sequence.num_prompt_tokens)
        committed = sequence.tokens[start:]

        endings_by_node = []
        for path in tree.paths():
            output = (*committed, *path)
            endings: set[int] = set()
            for length in self._prefix_lengths:
                endings.update(self._endings_by_prefix.get(output[-length:], ()))
            endings_by_node.append(endings)
        return endings_by_node
