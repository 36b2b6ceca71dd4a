"""PyTorch's attention, each way set up to do its best: masks are built beforehand, and KV heads are not repeated.

A peer takes queries [sequences, heads, nodes, dim], the number of KV heads, and what is visible [nodes, tokens].
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor], Tensor]  # from keys and values
FAMILIES = ("SDPA", "FlexAttention")
FLEX_BLOCK = 128


def _sdpa(backend: SDPBackend, queries: Tensor, kv_heads: int, visible: Tensor) -> Attend:
    """As a model would call it, which lets a back end see that it is decoding."""
    return partial(_with_backend, backend, queries, attn_mask=_bias(visible, 1), enable_gqa=True)


def _sdpa_folded(backend: SDPBackend, queries: Tensor, kv_heads: int, visible: Tensor) -> Attend:
    """A group's heads pose as more queries of one head, so that they share each load of the keys and values."""
    sequences, heads, _, dim = queries.shape
    folded = queries.view(sequences, kv_heads, -1, dim)
    return partial(_with_backend, backend, folded, attn_mask=_bias(visible, heads // kv_heads))


def _bias(visible: Tensor, repeats: int) -> Tensor | None:
    """One node needs none, which opens the way to the flash kernel."""
    return None if len(visible) == 1 else torch.where(visible, 0.0, -torch.inf).bfloat16().repeat(1, 1, repeats, 1)


def _with_backend(backend: SDPBackend, *tensors: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):  # a refusal warns once for every back end
        return scaled_dot_product_attention(*tensors, **options)


def _flex(queries: Tensor, kv_heads: int, visible: Tensor) -> Attend:
    torch.compiler.reset()  # or, after eight shapes, it would fall back to running uncompiled
    backend = "inductor" if queries.is_cuda else "eager"  # for a CPU, compiling takes a minute
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True, backend=backend)
    return partial(attend, queries, block_mask=_block_mask(visible), enable_gqa=True)


def _block_mask(visible: Tensor) -> BlockMask:
    """Masks only the last block. `create_block_mask` pads the queries, and so would take every block for partial."""
    nodes, tokens = visible.shape
    padded = pad(visible, (0, 0, 0, FLEX_BLOCK - nodes))
    blocks = torch.arange(tokens // FLEX_BLOCK, dtype=torch.int32, device=visible.device).view(1, 1, 1, -1)
    one, rest = (blocks.new_full((1, 1, 1), count) for count in (1, blocks.numel() - 1))

    def sees(sequence: Tensor, head: Tensor, node: Tensor, token: Tensor) -> Tensor:
        return padded[node, token]

    return BlockMask.from_kv_blocks(one, blocks.flip(-1), rest, blocks, FLEX_BLOCK, sees, (nodes, tokens))


PEERS: dict[str, Callable[[Tensor, int, Tensor], Attend]] = {
    "SDPA flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "SDPA flash, heads folded": partial(_sdpa_folded, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN, heads folded": partial(_sdpa_folded, SDPBackend.CUDNN_ATTENTION),
    "SDPA efficient, heads folded": partial(_sdpa_folded, SDPBackend.EFFICIENT_ATTENTION),
    "FlexAttention": _flex,
}
