"""Reads a kernel's machine code (SASS), as `cuobjdump -sass` prints it, and counts what its inner loops hold."""

import re
from typing import NamedTuple

TENSOR_CORE_INSTRUCTION = re.compile(r"\b(?:[HQ]G?MMA|UTC[HQ]MMA)\b")  # mma.sync or wgmma, and tcgen05.mma
BARRIER = re.compile(r"\bBAR\b")  # among the threads of a program


FUSED_MULTIPLY_ADD = re.compile(r"\bFFMA2?\b")  # FFMA2 is Blackwell's instruction for two at once.


class LoopCounts(NamedTuple):
    """The instructions in a loop's body, whether or not every turn runs them all."""

    instructions: int
    barriers: int
    tensor_core_instructions: int


def parse(sass):
    """The instructions, by address."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", sass)
    return {int(address, 16): text for address, text in lines}


def inner_loops(sass):
    """Counts each innermost loop that uses the tensor cores, in order of address."""
    return [
        LoopCounts(len(body), _count(BARRIER, body), _count(TENSOR_CORE_INSTRUCTION, body))
        for body in _inner_loop_bodies(parse(sass))
    ]


def count_fused_outside_inner_loops(sass):
    """The fused multiply-adds that lie in none of the `inner_loops`."""
    code = parse(sass)
    num_inside = sum(_count(FUSED_MULTIPLY_ADD, body) for body in _inner_loop_bodies(code))
    return _count(FUSED_MULTIPLY_ADD, code.values()) - num_inside


def longest_loop(sass):
    """The number of instructions in the longest loop, whatever it computes."""
    code = parse(sass)
    bodies = [
        [text for address, text in code.items() if first <= address <= last] for first, last in _backward_jumps(code)
    ]
    return max(len(body) for body in bodies if "EXIT" not in body)


def _inner_loop_bodies(code):
    bodies = {}
    for first, last in _backward_jumps(code):
        body = [text for address, text in code.items() if first <= address <= last]
        # Slow paths lie after the kernel's exit and jump back from there, which makes no loop.
        if _count(TENSOR_CORE_INSTRUCTION, body) and "EXIT" not in body:
            bodies[first, last] = body
    return [body for bounds, body in sorted(bodies.items()) if not any(_encloses(bounds, other) for other in bodies)]


def _backward_jumps(code):
    for address, text in code.items():
        jump = re.search(r"\bBRA\b.*\b0x([0-9a-f]+)", text)
        if jump and int(jump[1], 16) < address:
            yield int(jump[1], 16), address


def _encloses(outer, inner):
    return outer != inner and outer[0] <= inner[0] and inner[1] <= outer[1]


def _count(pattern, instructions):
    return sum(1 for text in instructions if pattern.search(text))
