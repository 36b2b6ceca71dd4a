"""How a model is dealt out to tensor ranks and pipeline stages. Nothing has to divide evenly."""

from itertools import pairwise


def refusal(heads: int, layers: int, ranks: int, stages: int) -> str | None:
    """Why a model cannot be split this way."""
    if ranks > heads:
        return f"its {heads} attention heads cannot be shared among {ranks} tensor ranks"
    if stages > layers:
        return f"its {layers} layers cannot be shared among {stages} pipeline stages"
    return None


def share_of(rank: int, ranks: int, size: int, unit: int = 1) -> range:
    """A rank's part of `size` things, cut at multiples of `unit` if there are enough for every rank to have one."""
    unit = unit if size >= unit * ranks else 1
    units = -(-size // unit)
    return range(units * rank // ranks * unit, min(units * (rank + 1) // ranks * unit, size))


def heads_of(rank: int, ranks: int, heads: int, kv_heads: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Where ranks outnumber KV heads, several copy each and share its queries."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = share_of(rank, ranks, kv_heads)
        return range(kv.start * group, kv.stop * group), kv
    head = next(head for head in range(kv_heads) if rank in share_of(head, kv_heads, ranks))
    holders = share_of(head, kv_heads, ranks)
    queries = share_of(rank - holders.start, len(holders), group)
    return range(head * group + queries.start, head * group + queries.stop), range(head, head + 1)


def layers_of(stages: int, layers: int, table: float, head: float) -> list[range]:
    """Runs of layers with about as many bytes each, given the embedding table's and the head's, counted in layers.

    Stage 0 has the last run, since it samples; stage 1 has the first.
    """
    cuts = [0]
    for index in range(1, stages):
        even = round((table + layers + head) * index / stages - table)
        cuts.append(min(max(even, cuts[-1] + 1), layers - (stages - index)))
    return [range(*pair) for pair in pairwise([*cuts, layers])]
