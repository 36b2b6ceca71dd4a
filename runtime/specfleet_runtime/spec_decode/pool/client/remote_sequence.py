"""What a target has told a pool pod about one sequence, and what the pod has drafted for it."""

import hashlib
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from specfleet_protocol.pool import MAX_AHEAD
from specfleet_protocol.v1 import pool_pb2 as pb
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.pool.client.connection import PodStream

MIN_LOOKAHEAD_DEPTH = 3  # The pool always drafts far enough ahead for probes to show what this depth would save.
NUM_KEPT_CHAINS = 2  # A probe may look back to before the latest rewind.


class DraftChain(NamedTuple):
    """The tokens that the pool has drafted since it last rewound."""

    start: int  # the position of the first
    tokens: list[int]
    confidences: list[float]


class ProposedToken(NamedTuple):
    position: int
    token: int


@dataclass
class RemoteSequence:
    remote_id: int
    sequence: Sequence
    stream: PodStream
    num_sent_tokens: int = 0
    requested_depth: int = 0  # of the latest draft request
    first_proposed: ProposedToken | None = None  # kept until its position is committed, for the statistics
    chains: deque[DraftChain] = field(default_factory=lambda: deque(maxlen=NUM_KEPT_CHAINS))

    def next_progress(self) -> pb.Progress:
        """The message with the tokens that the pod has not been sent. They then count as sent."""
        opening = self._opening() if self.num_sent_tokens == 0 else None
        tokens = self.sequence.tokens[self.num_sent_tokens :]
        self.num_sent_tokens = len(self.sequence.tokens)
        # The pool drafts this step's tokens, the one that the target adds to them, and the next step's.
        lookahead = 2 * max(self.requested_depth, MIN_LOOKAHEAD_DEPTH) + 1
        return pb.Progress(id=self.remote_id, tokens=tokens, ahead=lookahead, opening=opening)

    def add_drafts(self, drafts: pb.Guesses) -> bool:
        """Returns False if a working pool could not have sent them."""
        if not self.chains or self.chains[-1].start != drafts.basis:
            self.chains.append(DraftChain(drafts.basis, [], []))
        chain = self.chains[-1]
        chain.tokens.extend(drafts.tokens)
        chain.confidences.extend(drafts.confidences)
        return (
            chain.start <= self.num_sent_tokens
            and chain.start + len(chain.tokens) <= self.num_sent_tokens + MAX_AHEAD
            and len(chain.tokens) == len(chain.confidences)
            and all(0 <= confidence <= 1 for confidence in drafts.confidences)
        )

    def drafts_after(self, prefix_len: int, max_depth: int) -> list[tuple[int, float]]:
        """Draft tokens with their confidences, from the newest chain that has been right up to the prefix's end."""
        for chain in reversed(self.chains):
            offset = prefix_len - chain.start
            if offset >= 0 and chain.tokens[:offset] == self.sequence.tokens[chain.start : prefix_len]:
                return list(zip(chain.tokens[offset : offset + max_depth], chain.confidences[offset:], strict=False))
        return []

    def _opening(self) -> pb.Opening:
        sampling = self.sequence.sampling
        return pb.Opening(
            tenant=hashlib.sha256(self.sequence.tenant.encode(errors="surrogatepass")).digest(),
            limit=min(self.sequence.max_length, self.stream.max_context),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=sampling.seed,
            choice=sampling.choice_index,
        )
