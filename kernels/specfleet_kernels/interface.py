"""The operations that a kernel back end provides. `reference/` defines what each of them computes.

Every operation is row-invariant (batch-invariant): the bits of a row's result depend only on that row's inputs and on
the weight's shape. They never depend on how many rows there are, on where the row sits among them, or on how its
context is split between committed tokens and ancestors in a draft tree.

Operations write into buffers that the caller owns, and allocate nothing once warm. Tensors are contiguous. Every width
is a multiple of `WIDTH_ALIGNMENT`, and `head_dim` is a power of two, 64 to 512; the loader pads with zeros to suit.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from specfleet_kernels.latent import LatentCache, LatentQueries, LatentTransform
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState

WIDTH_ALIGNMENT = 64
PAGE_SIZE = 64  # tokens in a page of the KV cache
KV_SCALE_BLOCK = 64  # elements of one token's key or value that share an FP8 scale
ROTARY_PAIR_ALIGNMENT = 16  # A `cos_sin_cache` has a multiple of this many pairs.
WEIGHT_SCALE_BLOCK = 128  # input features that share an FP8 scale, in a block-scaled weight
MAX_EXPERTS = 512
MAX_SPAN_ROWS = 16  # the most rows in a span, and so the most nodes in a draft tree
MAX_LOGPROBS = 20  # the most top tokens that `compute_logprobs` reports for a row


class ScratchMemoryError(ValueError):
    """A forward pass has too many rows for a back end's scratch memory."""

    def __init__(self, contents: str) -> None:
        super().__init__(f"The GPU's scratch memory cannot hold {contents}")


class GroupScales(NamedTuple):
    """How the codes of a 4-bit weight become numbers. Each output has a scale for each group of inputs.

    | Format | Type of `scales`    | `group_size`                          | A weight is                 |
    | MXFP4  | float8_e8m0fnu      | 32                                    | e2m1(code) * scale          |
    | NVFP4  | float8_e4m3fn       | 16                                    | e2m1(code) * scale          |
    | INT4   | float16 or bfloat16 | a multiple of 32; the last may be cut | (code - zero point) * scale |
    """

    scales: Tensor  # [out_features, num_groups]; only those of INT4 may be negative
    group_size: int
    zero_points: Tensor | None = None  # for INT4: uint8, shaped like `scales`, and at most 16; None means 8
    output_scales: Tensor | None = None  # float32 [out_features], which multiply whole rows
    # int32 [in_features], the input that each column multiplies, as in GPTQ's act-order. With columns of zeros among
    # them, it may be longer than the input is wide.
    input_order: Tensor | None = None


class GateActivation(NamedTuple):
    """How a gated weight joins its two halves: `g * sigmoid(slope * g + cubic * g**3) * (u + up_offset)`.

    Here g is the gate's result, held under `limit`, and u is the up projection's, held within `limit` of zero.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    multiplier: float = 1.0  # of the result


SILU = GateActivation()
GELU_TANH = GateActivation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


def clamped_swiglu(limit: float = 7.0, alpha: float = 1.702) -> GateActivation:
    """The activation of gpt-oss."""
    return GateActivation(slope=alpha, limit=limit, up_offset=1.0)


class UnpackedWeight(NamedTuple):
    """A weight matrix in row-major order, as a checkpoint stores it."""

    # [out_features, in_features] of bfloat16, or of uint8 holding FP8. A 4-bit weight is uint8 and half as wide, with
    # each even input's code in the low bits.
    data: Tensor
    # For FP8: float32 [out_features], or [num_scale_blocks, out_features] if block-scaled.
    scales: Tensor | GroupScales | None


@dataclass(frozen=True)
class PackedWeight:
    """A weight matrix, or one for each expert, in the layout of the back end that packed it."""

    data: Tensor
    scales: Tensor | None
    gated: bool  # whether it was packed from the gate projection's rows followed by the up projection's
    fp8_activations: bool = False  # whether its products round their input to FP8; see `Kernels.linear`
    groups: GroupScales | None = None  # of a 4-bit weight, whose output scales have become `scales`
    smoothing: Tensor | None = None  # of an INT8 weight, as float32 [num_experts, in_features]; see `int8`
    # Packing leaves these two as they are here, and the weight's owner may replace them.
    activation: GateActivation = SILU
    bias: Tensor | None = None  # float32 [out_features] or [num_experts, out_features], in the unpacked order


@dataclass(frozen=True)
class DeferredNorm:
    """The output of an RMS norm, except that each row has yet to be divided by its root mean square.

    The `linear` that reads these rows divides its results instead. The rest of the norm needs only `WIDTH_ALIGNMENT`
    columns at a time, so the `linear` that produces the rows can do it, and the norm needs no kernel of its own.
    """

    weight: Tensor  # float32 [hidden_size]
    eps: float
    weighted: Tensor  # bfloat16 [num_rows, hidden_size], the input times `weight`
    square_sums: Tensor  # float32 [num_rows, hidden_size // WIDTH_ALIGNMENT], of each block of the input's columns


@dataclass(frozen=True)
class RoutingRules:
    """How a router's logits choose and weigh experts, in the order of these fields.

    By default, the highest logits are chosen, and an expert's weight is its softmax score. The tensors are float32
    [num_experts], padded to a multiple of `WIDTH_ALIGNMENT`.
    """

    # If not 0, a logit is the sum of two columns this far apart. That is how a float32 router is multiplied: as its
    # bfloat16 rounding, and as what the rounding left over.
    remainder_offset: int = 0
    logit_biases: Tensor | None = None  # added to the logits
    sigmoid: bool = False  # whether each score is the sigmoid of its own logit, rather than part of a softmax
    # If given, the experts with the highest sum of sigmoid score and bias are chosen. Weights leave the bias out.
    correction_biases: Tensor | None = None
    # The experts form equal groups in order of id. Only the `top_k_groups` with the highest total of their two best
    # such sums are chosen from. Groups need `correction_biases`.
    num_groups: int = 1
    top_k_groups: int = 1
    expert_scales: Tensor | None = None  # multiply the weights, after they are renormalised


@dataclass(frozen=True)
class GatedSharedExpert:
    """The output of an expert that every row passes through, which is weighted by the sigmoid of a logit."""

    outputs: Tensor  # float32 [num_rows, hidden_size]
    router_logits: Tensor  # float32 [num_rows, any]
    gate_column: int  # of `router_logits`


@dataclass(frozen=True)
class ExpertRouting:
    """Which experts each row goes to. A row and its j-th expert form a pair, which has the index `row * top_k + j`."""

    renormalize: bool  # whether the scores of a row's chosen experts are divided by their sum
    scaling_factor: float  # multiplies every routing weight
    topk_ids: Tensor  # int32 [num_rows, top_k], ascending within a row; -1 in padding rows
    topk_weights: Tensor  # float32 [num_rows, top_k]
    expert_num_pairs: Tensor  # int32 [num_experts]
    expert_pairs: Tensor  # int32 [num_experts, num_rows]; an expert's first `expert_num_pairs` entries are its pairs
    rules: RoutingRules = RoutingRules()
    # If set, a pair's weight multiplies the input of its expert, in `expert_linear`, and not the output.
    weights_on_inputs: bool = False
    shared_expert: GatedSharedExpert | None = None  # added by `combine_experts`, after the others


@dataclass(frozen=True)
class KVCache:
    """The keys and values of all layers.

    Slot s is token `s % PAGE_SIZE` of page `s // PAGE_SIZE`. A slot that has not been written may hold anything.
    Keys and values are bfloat16, or uint8 holding FP8. A back end may transpose the last two strides of `keys`.
    They may also be int8, which has the same scales as FP8; see `int8.Int8Kernels`.
    Pages may lie further apart than their size, by the same stride in `keys` and in `values`.
    """

    keys: Tensor  # [num_layers, num_pages, num_kv_heads, PAGE_SIZE, head_dim]
    values: Tensor  # [num_layers, num_pages, num_kv_heads, PAGE_SIZE, head_dim]
    # For FP8: float32 [num_layers, num_pages, num_kv_heads, 2 (keys, values), head_dim // KV_SCALE_BLOCK, PAGE_SIZE].
    scales: Tensor | None

    @property
    def is_int8(self) -> bool:
        return self.values.dtype == torch.int8

    def layer_tensors(self, layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """One layer's keys, values and scales."""
        return self.keys[layer], self.values[layer], None if self.scales is None else self.scales[layer]


@dataclass(frozen=True)
class SharedKeyOffset:
    """A vector that all of a head's keys share before RoPE, such as a large bias, which is kept out of an FP8 cache.

    Left in, it would use up the keys' precision. A query's dot product with the rotated vector is a weighted sum of the
    cosines and sines of the key's position, and attention adds that sum back to the score.
    """

    means: Tensor  # float32 [num_kv_heads, head_dim], the shared vector
    # bfloat16 [num_pages, PAGE_SIZE, head_dim]: the `cos_sin_cache`, laid out as the back end lays out one head's keys.
    paged_cos_sin: Tensor
    # float32 [num_rows, num_heads, head_dim]: the weights of that sum, which `rope_and_cache` leaves for `attention`.
    query_factors: Tensor


@dataclass(frozen=True)
class AttentionSinks:
    """A logit for each head, which joins every query's softmax as if it were the score of a token with no value."""

    logits: Tensor  # float32 [num_heads]
    # float32 [num_rows, num_heads]: each query's product with `QKVTransform.key_offsets`, which `rope_and_cache` leaves
    # for `attention`. The tokens' scores all lack it, so it must be taken from the sink's too.
    score_shifts: Tensor


@dataclass(frozen=True)
class ProjectionNorm:
    """Gives one mean square to all of a row's queries and one to all its keys, in place of one to each head."""

    square_sums: Tensor  # float32 [num_rows, num_blocks], from every tensor rank
    block_weights: Tensor  # float32 [2 (queries, keys), num_blocks]; a mean square is the weighted sum of a row


@dataclass(frozen=True)
class QKVTransform:
    """What is applied to a layer's queries, keys and values before attention, in the order of its first fields.

    With an FP8 cache, queries and keys also get a Hadamard transform after RoPE. It preserves their dot products, and
    spreads the rounding error of a large element over its whole block.
    """

    biases: Tensor  # float32 [num_heads + 2 * num_kv_heads, head_dim], added
    norm_eps: float | None  # if set, each query and key is divided by its root mean square
    gains: Tensor  # shaped like `biases`, multiplied
    # float32 [num_positions, 2 * num_pairs], RoPE's cosines and then its sines. Pair i is element i and the one half
    # a head later. Any further pairs do not rotate.
    cos_sin_cache: Tensor
    # float32 [num_kv_heads, head_dim], subtracted from every key just before it is stored. That shifts all of a query's
    # scores equally, so the softmax does not change.
    key_offsets: Tensor
    shared_key_offset: SharedKeyOffset | None = None
    norms_values: bool = False  # whether `norm_eps` applies to each value too
    projection_norm: ProjectionNorm | None = None
    query_scales: Tensor | None = None  # float32 [num_positions], multiplied into the queries of each position
    sinks: AttentionSinks | None = None
    # If not, the layer reads another's cache and has only queries. The offsets are then those of that layer's keys.
    writes_cache: bool = True

    @property
    def num_heads(self) -> int:
        return len(self.biases) - (2 * len(self.key_offsets) if self.writes_cache else 0)


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer's attention differs from a plain softmax over each row's whole context."""

    window: int | None = None  # If set, a row sees only the last `window` tokens of its context.
    is_chunked: bool = False  # If so, it sees only those since the last multiple of `window`.
    shared_key_offset: SharedKeyOffset | None = None
    sinks: AttentionSinks | None = None
    has_gates: bool = False  # If so, the result is multiplied by the sigmoid of the last `num_heads` heads of `qkv`.


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True)
class AttentionMetadata:
    """Where each row of a forward pass sits in its sequence. The tensors are int32, and no operation writes them.

    A row attends to the first `prefix_len` tokens of its sequence, and to token `prefix_len + j` for each set bit j of
    its tree mask. The highest bit is the row itself, and says where its key and value are stored. Its RoPE position is
    `prefix_len + popcount(tree_mask) - 1`. So:

    - A prompt token has its position as its prefix length, and the mask 1.
    - The nodes of a draft tree share a prefix length, and each one's mask marks itself and its ancestors.
    - A row with the mask 0 is padding. It stores nothing, belongs to no span, and its results are undefined.

    A span is up to `MAX_SPAN_ROWS` consecutive rows of one sequence, which share the loads of the keys and values that
    they can all see. Within a span, the prefix length stays the same or rises by one from each row to the next.
    """

    prefix_lens: Tensor  # [num_tokens]
    tree_masks: Tensor  # [num_tokens], below 2**31
    slot_mapping: Tensor  # [num_tokens], the slot of the row's own key and value
    query_start_loc: Tensor  # [num_spans + 1], each span's first row; spans that pad the batch are empty
    page_tables: Tensor  # [num_spans, max_num_pages]; entries past the end of a span's sequence are undefined
    max_query_len: int = MAX_SPAN_ROWS  # no span has more rows


@dataclass(frozen=True)
class SamplingMetadata:
    """How each row of logits is sampled."""

    temperatures: Tensor  # float32 [num_rows]; 0 is greedy
    top_ps: Tensor  # float32 [num_rows]
    noise_keys: Tensor  # int32 [num_rows, 2], from `noise.key`


@dataclass(frozen=True)
class LogitsRules:
    """How each row of logits is changed before it is sampled. A row that asks for nothing keeps its bits.

    `width` is that of the logits: the vocabulary size plus padding.
    """

    grammar_mask_index: Tensor  # int32 [num_rows], a row of `grammar_masks`, or -1 for no grammar
    grammar_masks: Tensor  # int32 [any, width // 32], a set bit for each allowed token, lowest bit first
    penalty_index: Tensor  # int32 [num_rows], a row of `logit_biases` and `token_counts`, or -1 for neither
    logit_biases: Tensor  # float32 [any, width]
    token_counts: Tensor  # int32 [any, width], twice a token's count in the output, plus one if it is in the prompt
    # int32 [num_rows, MAX_SPAN_ROWS], the output tokens that `token_counts` lacks so far; unused entries are `width`.
    draft_tokens: Tensor
    penalties: Tensor  # float32 [num_rows, 3]: repetition, frequency, presence
    top_ks: Tensor  # int32 [num_rows]; 0 keeps every token, and tokens that tie with the k-th are kept
    max_logit_gaps: Tensor  # float32 [num_rows], min_p as the distance under the highest logit at which tokens are kept


@dataclass(frozen=True)
class LogprobBuffers:
    """Which log-probabilities are wanted for each row of logits, and the buffers that receive them."""

    num_top_logprobs: Tensor  # int32 [num_rows], or -1 to skip the row
    scored_ids: Tensor  # int32 [num_rows], the token to score, or -1 for the one that was sampled
    # int32 [num_rows, MAX_LOGPROBS], tokens to report in place of the likeliest, unless a row's first is -1
    listed_ids: Tensor
    top_ids: Tensor  # int32 [num_rows, MAX_LOGPROBS], likeliest first, with ties going to the lowest id
    logprobs: Tensor  # float32 [num_rows, 1 + MAX_LOGPROBS], the scored token's and then those of `top_ids`
    ranks: Tensor  # int32 [num_rows], the scored token's place in that order, from 1. A sampled token gets none.


class Kernels(Protocol):
    device: torch.device
    needs_self_check: bool  # whether the engine compares its captured passes with the reference before it serves
    multiplies_fp8: bool  # whether the device has an FP8 product, without which FP8 activations save no time

    def quantize_weight(self, matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> None:
        """Fills `data` and `scales` as `fp8.quantize_with_scale_search` would, from bfloat16 on any device."""

    def pack_weight(
        self, data: Tensor, scales: Tensor | GroupScales | None, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        """Copies an `UnpackedWeight`, from the host or the device, into the layout that `linear` reads.

        Only an FP8 weight may ask for `fp8_activations`.
        """

    def pack_experts(
        self, matrices: Iterable[UnpackedWeight], num_experts: int, gated: bool, fp8_activations: bool = False
    ) -> PackedWeight:
        """Packs matrices of one shape and precision for `expert_linear`, holding only one of them at a time."""

    def allocate_kv_cache(
        self, num_layers: int, num_pages: int, num_kv_heads: int, head_dim: int, fp8: bool
    ) -> KVCache: ...

    def as_table(self, weight: PackedWeight) -> Tensor:
        """A view of an ungated BF16 weight, from which `embed` looks up the weights of single outputs."""

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float = 1.0) -> None:
        """Looks up int32 ids in a bfloat16 table, into float32 [num_rows, hidden_size]. An id past its end gives zeros.

        The table is [vocab_size, hidden_size], or in blocks: [row blocks, column blocks, a block's rows, its columns].
        Its values are multiplied by `multiplier`, and rounded to bfloat16 again.
        """

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        """Fills `out` from the rows of float32 `x`: all of them, or those in int32 `row_indices`."""

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        """Sets `out` to `(out + rms_norm(x) * weight) * scale`, fills `norm` from it, and leaves `x` zero.

        This is a norm after a block. All are float32, and `norm` gets the bits that `norm()` gives.
        """

    def activate(self, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> None:
        """Joins float32 `gates` with as many columns of float32 `ups`, from `first_column` on, into bfloat16 `out`."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces float32 [num_rows, width] by `cap * tanh(x / cap)`."""

    def linear(
        self,
        x: Tensor | DeferredNorm,
        weight: PackedWeight,
        out: Tensor,
        add: bool = False,
        norm: DeferredNorm | None = None,
    ) -> None:
        """Multiplies bfloat16 [num_rows, in_features] into float32 [num_rows, out_features], or adds to it if `add`.

        The weight's bias is added to the product. A gated weight then gives its activation of the two halves instead,
        as bfloat16 [num_rows, out_features // 2].
        A `norm` is filled from the float32 `out`, with the bits that `norm()` gives. It must not share memory with `x`.

        A weight with `fp8_activations` first rounds the bfloat16 rows, as `fp8.quantize_activations` does. Each block
        of FP8 products is then summed from zero, and added to a float32 total times its scales.
        """

    def route_to_experts(self, router_logits: Tensor, tree_masks: Tensor, routing: ExpertRouting) -> None:
        """Chooses and weighs each row's experts from float32 logits, by `routing.rules`. Ties go to the lowest id.

        `tree_masks` serves only to tell which rows are padding.
        """

    def expert_linear(
        self, x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting, out: Tensor
    ) -> None:
        """Runs `linear` for each pair with its expert's matrix, into a row of `out` for each pair.

        A `DeferredNorm` as input has a row for each token, and a tensor has a row for each pair.
        """

    def combine_experts(
        self, expert_outputs: Tensor, routing: ExpertRouting, out: Tensor, norm: DeferredNorm | None = None
    ) -> None:
        """Adds to each float32 row its pairs' float32 outputs times their weights, in order, and fills `norm`."""

    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        """Transforms the queries in place, and writes the transformed keys and values to the cache.

        `qkv` is float32 [num_tokens, any, head_dim]. A row starts with the heads that `transform` has, and any further
        ones are left alone.
        """

    def attention(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        """Attends from the queries that `rope_and_cache` left in `qkv` to the cache.

        `out` is bfloat16 [num_tokens, num_heads * head_dim]. Here a mask says only what its row sees, so rows that are
        all given the mask of their span's last row all see each other.
        """

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        """Runs a causal convolution, the gated delta rule and a gated RMS norm; see `specfleet_kernels.recurrent`.

        `qkvz` is float32 [num_tokens, heads, head_dim], with query, key, value and gate heads in that order. `ba` is
        float32 [num_tokens, 2, padded num_value_heads]. `out` is bfloat16 [num_tokens, num_value_heads * head_dim].

        The page tables are those of the state. A sequence appears once, in consecutive spans, and its rows are a prompt
        or a chain. They start at position 0, or within the last span that its state saw, or just after that span.
        """

    def copy_slots(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        """Copies between int32 slots in every layer, in order, so a destination may be an earlier copy's source."""

    def allocate_latent_cache(self, num_layers: int, num_pages: int, latent_dim: int, fp8: bool) -> LatentCache:
        """`latent_dim` is one of `latent.LATENT_DIMS`."""

    def latent_rope_and_cache(
        self,
        kv: Tensor,
        queries: Tensor,
        transform: LatentTransform,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        out: Tensor,
    ) -> None:
        """Writes each row's normalised latent and rotated key to the cache, and its rotated queries to `out`.

        `kv` is float32 [num_tokens, latent_dim + ROTARY_KEY_DIM]. `queries` and `out` are float32 [num_tokens,
        num_heads, ROTARY_KEY_DIM]. The rows of `queries` may lie any multiple of `WIDTH_ALIGNMENT` apart.
        """

    def head_linear(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        """Multiplies each head of [num_rows, num_heads, inputs] by its own matrix, from `latent.tile_head_weights`.

        `x` is bfloat16, or float32 that is rounded to it. Its rows may lie any multiple of `WIDTH_ALIGNMENT` apart.
        `out` is bfloat16 [num_rows, num_heads, outputs].
        """

    def latent_attention(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """Gives each query a softmax-weighted sum of its context's latents, shaped like `queries.absorbed`."""

    def copy_latent_slots(self, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
        """As `copy_slots`."""

    def process_logits(self, logits: Tensor, vocab_size: int, rules: LogitsRules, out: Tensor) -> None:
        """Applies the rules to the first `vocab_size` columns of float32 logits. Excluded tokens get -inf.

        `out` may be `logits` itself.
        """

    def compute_logprobs(self, logits: Tensor, vocab_size: int, sampled_ids: Tensor, buffers: LogprobBuffers) -> None:
        """Fills `buffers` from the first `vocab_size` columns of float32 logits. `sampled_ids` is int32 [num_rows]."""

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        """Samples from the first `vocab_size` columns of float32 logits into int32 [num_rows, num_choices], best first.

        Drafters ask for several choices and their float32 `probs`. The target model asks for one, without `probs`.
        """

    def run_torch_op(self, function: Callable[[], object]) -> None:
        """Runs torch's own operations, such as a collective, in order with these kernels. It can be captured."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns a cheap way to replay the operations that `launch` calls, on the same buffers with new contents.

        `launch` must call nothing else that touches a tensor's contents. Capturing may run it, so it must be
        repeatable.
        """

    def padded_size(self, count: int) -> int:
        """The number of rows or spans to pad `count` to, so that few shapes need capturing."""

    def disable_dependent_launch(self) -> bool:
        """Stops kernels from overlapping in later launches and captures. Returns whether they could until now."""
