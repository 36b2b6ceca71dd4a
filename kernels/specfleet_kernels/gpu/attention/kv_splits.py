"""How attention splits a context.

A context's logical pages are dealt to `MAX_KV_SPLITS` splits in turn, in chunks of `CHUNK_PAGES`. Unlike
FlashDecoding's equal shares, a page's split thus depends on its position alone, and not on the context's length or on
the batch. Each split makes a partial result from its pages in order, and the splits are merged in order.
"""

import triton
import triton.language as tl

CHUNK_PAGES = tl.constexpr(8)
MAX_KV_SPLITS = tl.constexpr(32)


@triton.jit
def count_split_pages(split: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    """How many of a context's first `num_pages` pages belong to this split."""
    from_whole_rounds = num_pages // (CHUNK_PAGES * MAX_KV_SPLITS) * CHUNK_PAGES
    remaining = num_pages % (CHUNK_PAGES * MAX_KV_SPLITS) - split * CHUNK_PAGES
    return from_whole_rounds + tl.minimum(tl.maximum(remaining, 0), CHUNK_PAGES)


@triton.jit
def nth_split_page(split: tl.tensor, n: tl.tensor) -> tl.tensor:
    return (n // CHUNK_PAGES * MAX_KV_SPLITS + split) * CHUNK_PAGES + n % CHUNK_PAGES


@triton.jit
def split_of_page(page: tl.tensor) -> tl.tensor:
    return page // CHUNK_PAGES % MAX_KV_SPLITS


@triton.jit
def count_used_splits(first_page: tl.tensor, end_page: tl.tensor) -> tl.tensor:
    return tl.minimum((end_page - 1) // CHUNK_PAGES - first_page // CHUNK_PAGES + 1, MAX_KV_SPLITS)


@triton.jit
def nth_used_split(n: tl.tensor, first_page: tl.tensor, end_page: tl.tensor) -> tl.tensor:
    """The splits that a range of pages uses, in ascending order. A sliding window may wrap around to split 0."""
    first_split = split_of_page(first_page)
    num_wrapped = tl.maximum(first_split + count_used_splits(first_page, end_page) - MAX_KV_SPLITS, 0)
    return tl.where(n < num_wrapped, n, first_split + n - num_wrapped)


@triton.jit
def window_start(context_len: tl.tensor, window: tl.tensor, is_chunked: tl.tensor) -> tl.tensor:
    """The first position that a row attends to. It is negative until a sliding window has filled."""
    return (context_len - 1) // window * window if is_chunked else context_len - window
