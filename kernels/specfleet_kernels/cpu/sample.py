"""Gumbel-max sampling, with no sort."""

import numpy as np

from specfleet_kernels.cpu.compiler import kernel, routine
from specfleet_kernels.cpu.elementary import exp, log
from specfleet_kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Lanes,
    at,
    count_from,
    largest,
    load,
    maximum,
    splat,
    store,
    to_floats,
    total,
    where,
)
from specfleet_kernels.noise import MULTIPLIERS, SHIFTS, UNIFORM_BITS


@kernel
def sample(
    row: int,
    scratch: Floats,
    logits: Floats,
    temperatures: Floats,
    top_ps: Floats,
    keys: Ints,
    tokens: Ints,
    chances: Floats,
    width: int,
    vocab: int,
    choices: int,
    wants_chances: int,
) -> None:
    scaled, scores, temperature = scratch, at(scratch, width + LANES), temperatures[row]
    copy_row(at(logits, row * width), scaled, vocab)
    if temperature > 0:
        peak = scaled[best_above(scaled, scaled, vocab, -np.inf)]
        for i in range(0, vocab, LANES):
            store(scaled, i, (load(scaled, i) - peak) / temperature)
            store(scores, i, load(scaled, i) + _gumbel(i, keys[2 * row], keys[2 * row + 1]))
    else:
        scores = scaled
    token = best_above(scores, scaled, vocab, -np.inf)
    peak = scores[token]
    if temperature > 0 and top_ps[row] < 1:
        # If the winner is outside the nucleus, so is every token that is no likelier: try again among the rest.
        nucleus = top_ps[row] * mass_above(scaled, vocab, 0.0, -np.inf)
        while scaled[token] < 0 and mass_above(scaled, vocab, 0.0, scaled[token]) >= nucleus:
            token = best_above(scores, scaled, vocab, scaled[token])
    whole = mass_above(scores, vocab, peak, -np.inf) if wants_chances else 1.0
    for choice in range(choices):
        if choice:
            scores[token] = -np.inf
            token = best_above(scores, scaled, vocab, -np.inf)
        tokens[row * choices + choice] = token
        if wants_chances:
            chances[row * choices + choice] = np.exp(scores[token] - peak) / whole


@routine
def copy_row(logits: Floats, copy: Floats, vocab: int) -> None:
    """Fills the last vector with -inf, so the copy needs `LANES` spare floats."""
    for i in range(0, vocab, LANES):
        store(copy, i, load(logits, i))
    store(copy, vocab, splat(-np.inf))


@routine
def _gumbel(first: int, low: int, high: int) -> Lanes:
    bits = count_from(first)
    for word in (low, high):
        bits = bits ^ word
        bits = (bits ^ (bits >> SHIFTS[0])) * MULTIPLIERS[0]
        bits = (bits ^ (bits >> SHIFTS[1])) * MULTIPLIERS[1]
        bits = bits ^ (bits >> SHIFTS[2])
    uniform = (to_floats(bits >> (32 - UNIFORM_BITS)) + 0.5) * 2.0**-UNIFORM_BITS
    return 0.0 - log(0.0 - log(uniform))


@routine
def best_above(scores: Floats, scaled: Floats, vocab: int, floor: float) -> int:
    """The lowest id with the best score, among tokens whose scaled logit is above `floor`."""
    best, places = splat(-np.inf), splat(0.0)
    for i in range(0, vocab, LANES):
        candidates = where(load(scaled, i) > floor, load(scores, i), -np.inf)
        places = where(candidates > best, to_floats(count_from(i)), places)
        best = maximum(candidates, best)
    return int(-largest(where(best < largest(best), -np.inf, 0.0 - places)))


@routine
def mass_above(x: Floats, vocab: int, peak: float, floor: float) -> float:
    sums = splat(0.0)
    for i in range(0, vocab, LANES):
        sums = sums + where(load(x, i) > floor, exp(load(x, i) - peak), 0.0)
    return total(sums)
