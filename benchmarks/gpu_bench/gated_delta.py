"""A gated delta layer between its products: the convolution, the recurrence and the gated norm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpu_bench.bench import Bench, check_agreement
from gpu_bench.figures import Figure
from specfleet_kernels.interface import MAX_SPAN_ROWS, AttentionMetadata, Kernels
from specfleet_kernels.recurrent import (
    CONV_WIDTH,
    STATE_BLOCK_SIZE,
    GatedDeltaWeights,
    RecurrentState,
    StateLayout,
    state_layout,
)
from specfleet_kernels.reference import ReferenceKernels
from specfleet_runtime.loading.padding import padded_width


def measure(bench: Bench) -> Iterator[Figure]:
    layout = state_layout(*bench.sizes.gated_delta_heads)
    _check_against_reference(bench, layout)

    for num_seqs, num_rows in bench.sizes.gated_delta_decodes:
        seconds = _time_layer(bench, layout, num_seqs, num_rows, position=1)
        num_bytes = 2 * num_seqs * layout.keys * torch.float32.itemsize  # The matrices are read and written.
        name = f"Gated delta, sequences: {num_seqs}, rows: {num_rows}"
        details = {"bytes": num_bytes, "seconds": seconds}
        yield Figure(name, bench.percent_of_bandwidth(num_bytes, seconds), "% of bandwidth", details=details)

    prompt_len = max(bench.sizes.all_row_counts)
    seconds = _time_layer(bench, layout, num_seqs=1, num_rows=prompt_len, position=0)
    yield Figure(
        f"Gated delta, a prompt of {prompt_len}", prompt_len / seconds, "tokens/s", details={"seconds": seconds}
    )


class _Pass:
    """Random inputs on one back end. Each sequence's states fill a page."""

    def __init__(
        self, kernels: Kernels, layout: StateLayout, num_seqs: int, num_rows: int, position: int, num_layers: int = 1
    ) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(kernels.device)

        self._kernels = kernels
        num_tokens = num_seqs * num_rows
        num_heads = layout.num_value_heads
        conv = random(layout.num_conv_heads, CONV_WIDTH, layout.head_dim)
        self._weights = GatedDeltaWeights(layout, conv, -random(num_heads, 2).abs(), random(layout.head_dim), 1e-6)
        self._qkvz = random(num_tokens, layout.num_conv_heads + num_heads, layout.head_dim)
        self._ba = random(num_tokens, 2, padded_width(num_heads))
        self.out = self._qkvz.new_zeros(num_tokens, num_heads * layout.head_dim, dtype=torch.bfloat16)

        self._metadata = _metadata(kernels.device, num_seqs, num_rows, position)
        pages = self._qkvz.new_zeros(num_seqs, num_layers * layout.num_blocks, STATE_BLOCK_SIZE)
        self._states = [RecurrentState(pages, layer * layout.num_blocks) for layer in range(num_layers)]

    def run(self) -> None:
        for state in self._states:
            self._kernels.gated_delta(self._qkvz, self._ba, self._weights, self._metadata, state, self.out)


def _metadata(device: torch.device, num_seqs: int, num_rows: int, position: int) -> AttentionMetadata:
    def ints(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    num_tokens = num_seqs * num_rows
    starts = [seq * num_rows + row for seq in range(num_seqs) for row in range(0, num_rows, MAX_SPAN_ROWS)]
    return AttentionMetadata(
        prefix_lens=ints([*range(position, position + num_rows)] * num_seqs),
        tree_masks=ints([1] * num_tokens),
        slot_mapping=ints([0] * num_tokens),
        query_start_loc=ints([*starts, num_tokens]),
        page_tables=ints([start // num_rows for start in starts])[:, None],
    )


def _check_against_reference(bench: Bench, layout: StateLayout) -> None:
    ours = _Pass(bench.kernels, layout, num_seqs=1, num_rows=MAX_SPAN_ROWS + 1, position=0)
    reference = _Pass(ReferenceKernels(), layout, num_seqs=1, num_rows=MAX_SPAN_ROWS + 1, position=0)
    ours.run()
    reference.run()
    check_agreement(ours.out.cpu(), reference.out)


def _time_layer(bench: Bench, layout: StateLayout, num_seqs: int, num_rows: int, position: int) -> float:
    """A repeated pass replays no rows of the log, where a real one replays those that were accepted."""
    is_prompt = position == 0  # It reads no state, so it needs no copies to keep that out of the L2 cache.
    num_layers = 1 if is_prompt else bench.num_copies(num_seqs * layout.keys * torch.float32.itemsize)
    return bench.time_graph(_Pass(bench.kernels, layout, num_seqs, num_rows, position, num_layers).run) / num_layers
