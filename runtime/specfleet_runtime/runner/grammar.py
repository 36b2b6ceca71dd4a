"""Follows a request's grammar through its committed tokens, and down each branch of a tree of guesses."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from specfleet_runtime.runner.tree import Tree
from specfleet_runtime.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Sieves = dict[int, tuple[np.ndarray, bool] | None]

KEPT = 64  # compiled grammars
END = "<|end of grammar|>"  # for the library, which wants one end token; each request has its own


class Grammars:
    """Imports llguidance on first use, so that a host without it can run everything else."""

    def __init__(self, tokenizer: Path) -> None:
        self._file = tokenizer
        self.compile = lru_cache(KEPT)(self._compile)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer = Tokenizer.from_file(str(self._file))
        tokenizer.add_special_tokens([END])
        return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(END))

    def _compile(self, grammar: str, tenant: str) -> "LLMatcher":
        """Lets other threads run. `tenant` keeps one from telling, by the delay, which grammars another uses."""
        from llguidance import LLMatcher

        return LLMatcher(self.tokenizer, grammar, log_level=0)


class Guide:
    def __init__(self, start: "LLMatcher", sequence: Sequence) -> None:
        self._start, self._sequence = start, sequence
        self._matcher, self._followed = start.deep_copy(), sequence.prompt_length

    def sieves(self, tree: Tree) -> Sieves:
        """For each node that the grammar can reach, the bits of the tokens that may follow, and whether it may end.

        None marks a node after which the library gave up. At the root that ends the sequence; at a guess it must not,
        or the outcome would depend on K.
        """
        self._matcher.consume_tokens(self._sequence.tokens[self._followed :])
        self._followed, found = len(self._sequence.tokens), Sieves()
        self._descend(tree, 0, found)
        if self._matcher.is_error():
            if found[0] is None:
                self._sequence.error = f"The grammar cannot go on: {self._matcher.get_error().splitlines()[0]}"
            self._matcher, self._followed = self._start.deep_copy(), self._sequence.prompt_length
        return found

    def _descend(self, tree: Tree, node: int, found: Sieves) -> None:
        matcher = self._matcher
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32)
        found[node] = None if matcher.is_error() else (bits, matcher.is_accepting())
        for child in (child for child, parent in enumerate(tree.parents) if parent == node):
            token = tree.tokens[child]
            if matcher.is_error():
                found[child] = None
            elif bits[token // 32] >> token % 32 & 1:
                matcher.consume_token(token)
                self._descend(tree, child, found)
                matcher.rollback(1)
