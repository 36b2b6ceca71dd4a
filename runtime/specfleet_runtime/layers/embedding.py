"""The embedding table, split over tensor ranks by token id."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import padded_width
from specfleet_runtime.loading.weight_spec import TensorSplit

TABLE_DTYPE = torch.bfloat16


def local_token_ids(vocab_size: int, split: TensorSplit) -> range:
    """Every rank has equally many, so that their logits lie end to end. Those past the vocabulary are padding."""
    num_ids = padded_width(cdiv(vocab_size, split.tp_size))
    return range(split.tp_rank * num_ids, (split.tp_rank + 1) * num_ids)


@dataclass(frozen=True)
class EmbeddingConfig:
    vocab_size: int
    hidden_size: int
    multiplier: float = 1.0

    def table_shape(self, split: TensorSplit) -> tuple[int, int]:
        return len(local_token_ids(self.vocab_size, split)), padded_width(self.hidden_size)


class VocabParallelEmbedding:
    def __init__(
        self,
        config: EmbeddingConfig,
        loader: WeightLoader,
        buffers: SharedBuffers,
        all_reduce: AllReduce | None = None,
        tied_table: Tensor | None = None,
    ) -> None:
        self._kernels = loader.kernels
        self._all_reduce = all_reduce
        self._multiplier = config.multiplier
        self.table = _read_table(config, loader) if tied_table is None else tied_table

        if all_reduce is not None:
            token_ids = local_token_ids(config.vocab_size, loader.split)
            # The tokens of other ranks get rows past the table's end, which read as zeros.
            rows = torch.arange(config.vocab_size, dtype=torch.int32, device=self._kernels.device) - token_ids.start
            self._row_of_token = rows.masked_fill_(rows < 0, len(token_ids))
            self._rows = buffers.get("embedding rows", dtype=torch.int32)

    def __call__(self, tokens: Tensor, residual: Tensor) -> None:
        if self._all_reduce is None:
            self._kernels.embed(self.table, tokens, residual, self._multiplier)
            return

        rows = self._rows[: len(tokens)]

        def find_rows_and_clear_residual() -> None:
            torch.index_select(self._row_of_token, 0, tokens, out=rows)
            residual.zero_()

        self._kernels.run_torch_op(find_rows_and_clear_residual)
        self._kernels.embed(self.table, rows, self._all_reduce.partial[: len(tokens)], self._multiplier)
        self._all_reduce.add_to(residual, norm=None)


def _read_table(config: EmbeddingConfig, loader: WeightLoader) -> Tensor:
    checkpoint = loader.checkpoint
    stored = checkpoint.read(f"{checkpoint.embeddings_name}.weight", (config.vocab_size, config.hidden_size))
    if stored.dtype == torch.float8_e4m3fn:
        raise checkpoint.load_error("its embedding table is quantised, for which there is no support")

    token_ids = local_token_ids(config.vocab_size, loader.split)
    local_rows = stored[token_ids.start : token_ids.stop]
    table = torch.zeros(config.table_shape(loader.split), dtype=TABLE_DTYPE, device=loader.kernels.device)
    table[: len(local_rows), : config.hidden_size] = local_rows
    return table
