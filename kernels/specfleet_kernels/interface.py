"""What a back end provides. `reference.py` defines what each operation computes.

Every operation is row-invariant: the bits of a row's result depend on that row's inputs and on the weight's shape,
never on how many rows there are, where the row sits among them, or how its context is split between committed tokens
and ancestors in a tree. Operations write into buffers that the caller owns, and allocate nothing once warm.

Tensors are contiguous. Every width is a multiple of `ALIGN` and a head's is 64, 128 or 256; the loader pads with zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

ALIGN = 64
PAGE = 64  # tokens in a page of the KV cache
TILE = 64  # elements of a key or value that share an FP8 scale
SPAN = 16  # the most rows in a span, and so the most nodes in a tree
LIKELIEST = 20  # the most tokens of a row that `score` reports


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor  # bfloat16, or uint8 holding FP8
    scales: Tensor | None  # float32 [outputs], for FP8
    gated: bool  # the gate's rows, then as many of the up projection's


@dataclass(frozen=True)
class Normed:
    """An RMS norm and its rows, all but the division by each row's root mean square.

    The `linear` that reads the rows divides its results instead. What is left needs only `ALIGN` columns at a time, so
    the `linear` that makes the rows can do it, and the norm needs no pass of its own.
    """

    weight: Tensor  # float32 [width]
    eps: float
    weighted: Tensor  # bfloat16 [rows, width], the rows times the weight
    squares: Tensor  # float32 [rows, width // ALIGN], the sum of squares of each run of columns, before the weight


@dataclass(frozen=True)
class Cache:
    """Keys and values of all layers. Slot s is token `s % PAGE` of page `s // PAGE`. Unwritten slots hold anything."""

    keys: Tensor  # [layers, pages, heads, PAGE, dim], bfloat16 or uint8; a back end may transpose the last two strides
    values: Tensor  # [layers, pages, heads, PAGE, dim]
    scales: Tensor | None  # float32 [layers, pages, heads, 2 (keys, values), dim // TILE, PAGE], for FP8


@dataclass(frozen=True)
class Batch:
    """Where each row of a pass sits in its sequence. All fields are int32.

    A row attends to the first `base` tokens of its sequence, then to token `base + j` for each bit j of its `mask`.
    The highest bit is the row itself, and says where its key and value are stored; its rotary position is
    `base + popcount(mask) - 1`. So a prompt token has its position as base and the mask 1, while the nodes of a tree
    share a base and have their ancestors as masks. A row with the mask 0 is padding: it stores nothing, belongs to
    no span, and its results are undefined.

    A span is a run of at most `SPAN` rows of one sequence; they share loads of the keys and values that all can see.
    Within a span, bases never fall and rise by at most one from a row to the next.
    """

    bases: Tensor  # [rows]
    masks: Tensor  # [rows], below 2**31
    slots: Tensor  # [rows], the slot of the row's own key and value
    starts: Tensor  # [spans + 1], each span's first row; spans that pad the batch are empty
    tables: Tensor  # [spans, most pages], the pages of each span's sequence; entries past its end are undefined


@dataclass(frozen=True)
class Draws:
    """How each row of logits is sampled."""

    temperatures: Tensor  # float32 [rows]; 0 is greedy
    top_ps: Tensor  # float32 [rows]
    keys: Tensor  # int32 [rows, 2], from `noise.key(seed, position)`


@dataclass(frozen=True)
class Rules:
    """How each row of logits is changed before it is sampled. A row that asks for nothing keeps its bits."""

    sieves: Tensor  # int32 [rows], a row of `allowed`, or -1
    allowed: Tensor  # int32 [any, width // 32], a bit for each token that may be chosen, the lowest first
    seats: Tensor  # int32 [rows], a row of `biases` and `counts`, or -1 for no bias and no penalty
    biases: Tensor  # float32 [any, width]
    counts: Tensor  # int32 [any, width], twice a token's count in the answer, plus one if it is in the prompt
    guesses: Tensor  # int32 [rows, SPAN], the answer's tokens that `counts` lacks; spare entries are `width`
    penalties: Tensor  # float32 [rows, 3]: repetition, frequency, presence
    top_ks: Tensor  # int32 [rows]; 0 keeps all, and ties with the last one stay
    reaches: Tensor  # float32 [rows], how far under the highest logit one may lie and stay


@dataclass(frozen=True)
class Scores:
    """What is asked about each row of logits, and room for the log-probabilities."""

    depths: Tensor  # int32 [rows], how many of the likeliest tokens to find, or -1 to skip the row
    given: Tensor  # int32 [rows], the token to score, or -1 for the one that was chosen
    ids: Tensor  # int32 [rows, LIKELIEST], best first, then lowest
    values: Tensor  # float32 [rows, 1 + LIKELIEST], the scored token's, then those of `ids`


class Kernels(Protocol):
    device: torch.device

    def pack(self, data: Tensor, scales: Tensor | None, gated: bool) -> Weight:
        """Copies a matrix [outputs, inputs], from the host or the device, into the layout that `linear` reads."""

    def allocate(self, layers: int, pages: int, heads: int, dim: int, fp8: bool) -> Cache: ...

    def embed(self, table: Tensor, tokens: Tensor, out: Tensor) -> None:
        """bfloat16 [vocabulary, width] and int32 [rows] to float32 [rows, width]."""

    def norm(self, x: Tensor, out: Normed, picks: Tensor | None = None) -> None:
        """Fills `out` from float32 rows, all or those in int32 `picks`."""

    def linear(
        self, x: Tensor | Normed, weight: Weight, out: Tensor, add: bool = False, norm: Normed | None = None
    ) -> None:
        """bfloat16 [rows, inputs] to float32 [rows, outputs], stored or added; if gated, to bfloat16 of half that.

        A `norm` is filled from the float32 `out`, with the bits that `norm()` gives. It must not share memory with `x`.
        """

    def rotary_write(self, qkv: Tensor, angles: Tensor, batch: Batch, cache: Cache, layer: int) -> None:
        """Rotates the queries of float32 [rows, heads + 2 * KV heads, dim] in place, and caches keys and values.

        `angles` is float32 [positions, dim]: the cosines, then the sines.
        """

    def attention(self, qkv: Tensor, batch: Batch, cache: Cache, layer: int, scale: float, out: Tensor) -> None:
        """Attends from the rotated queries to the cache, into bfloat16 [rows, heads * dim]."""

    def move(self, cache: Cache, sources: Tensor, targets: Tensor) -> None:
        """Copies int32 slots in every layer, one after the other: a target may be an earlier source."""

    def shape(self, logits: Tensor, vocab: int, rules: Rules, out: Tensor) -> None:
        """Copies the first `vocab` columns of float32 logits under their rules. What is ruled out becomes -inf."""

    def score(self, logits: Tensor, vocab: int, chosen: Tensor, scores: Scores) -> None:
        """Fills in `scores` from the first `vocab` columns of float32 logits. `chosen` is int32 [rows]."""

    def sample(self, logits: Tensor, vocab: int, draws: Draws, tokens: Tensor, chances: Tensor | None = None) -> None:
        """Chooses among the first `vocab` columns of float32 logits, into int32 [rows, choices], best first.

        Drafters ask for several choices and for their float32 `chances`; the target asks for one and none.
        """

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns a cheap way to repeat the operations that `launch` calls, on the same buffers with new contents.

        `launch` calls nothing else that touches a tensor's contents. Capturing may run it, so it must be repeatable.
        """

    def bucket(self, count: int) -> int:
        """The number of rows or spans to pad `count` to, so that few shapes are captured."""
