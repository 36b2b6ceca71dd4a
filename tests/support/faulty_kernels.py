"""A stand-in for a card, made of the CPU kernels, and ways for it to misbehave."""

import multiprocessing
from dataclasses import dataclass, replace

import torch

from specfleet_kernels.cpu import backend
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.runner.startup import build
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer


class Card(CpuKernels):
    """It is checked at start, and has dependent launch. As on a GPU, a capture keeps the setting that it had."""

    needs_self_check = True

    def __init__(self, threads=1, race=None, dependent_launch=True):
        super().__init__(threads)
        self.race = race
        self.dependent_launch = dependent_launch
        self.overlapping = False
        self.products = 0

    def disable_dependent_launch(self):
        was_on = self.dependent_launch
        self.dependent_launch = False
        return was_on

    def linear(self, x, weight, out, add=False, norm=None):
        super().linear(x, weight, out, add, norm)
        dependent_launch = self.dependent_launch

        def misbehave():
            self.products += 1
            if self.race(Launch(len(out), self.products, dependent_launch, self.overlapping)):
                out[-1] = torch.nextafter(out[-1], out[-1] + 1)  # the smallest error that there can be

        if self.race:
            self.run_torch_op(misbehave)

    def token_buffer(self, device):
        """Makes the engine overlap steps as it does on a GPU, and tells the card when it does."""
        card = self

        class OverlapReportingBuffer(DeviceTokenBuffer):
            def start_async_read(self):
                card.overlapping = True
                super().start_async_read()

            def read(self):
                card.overlapping = False
                return super().read()

        token_buffer = OverlapReportingBuffer(device)
        token_buffer.async_output = True
        return token_buffer


@dataclass(frozen=True)
class Launch:
    rows: int
    number: int
    dependent: bool
    overlapped: bool


RACES = {
    "none": None,
    "when overlapped": lambda launch: launch.overlapped,
    "in dependent launches": lambda launch: launch.dependent and launch.number % 97 == 0,
    "always": lambda launch: launch.number % 97 == 0,
}


def _scale(tensor):
    return lambda: tensor.mul_(1.25)


class WrongOperation(Card):
    """One operation is wrong in the same way for every row, so that only the reference can tell."""

    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def _corrupt(self, operation, change):
        if operation == self.operation:
            self.run_torch_op(change)

    def embed(self, table, tokens, out, multiplier=1.0):
        super().embed(table, tokens, out, multiplier)
        self._corrupt("embed", _scale(out))

    def norm(self, x, out, row_indices=None):
        super().norm(x, out, row_indices)
        self._corrupt("norm", _scale(out.square_sums))

    def linear(self, x, weight, out, add=False, norm=None):
        super().linear(x, weight, out, add, norm)
        self._corrupt("linear", lambda: out[:, 5::64].zero_())

    def route_to_experts(self, logits, tree_masks, routing):
        super().route_to_experts(logits, tree_masks, routing)
        self._corrupt("route_to_experts", _scale(routing.topk_weights))

    def expert_linear(self, x, weight, routing, out):
        super().expert_linear(x, weight, routing, out)
        self._corrupt("expert_linear", _scale(out))

    def combine_experts(self, expert_outputs, routing, out, norm=None):
        super().combine_experts(expert_outputs, routing, out, norm)
        self._corrupt("combine_experts", _scale(out))

    def rope_and_cache(self, qkv, transform, metadata, cache, layer):
        if self.operation == "rope_and_cache":
            self.offsets = getattr(self, "offsets", transform.key_offsets + 1)
            transform = replace(transform, key_offsets=self.offsets)
        super().rope_and_cache(qkv, transform, metadata, cache, layer)

    def attention(self, qkv, metadata, cache, layer, scale, out, options):
        if self.operation == "attention":
            options = replace(options, window=256)  # It forgets the start of a long context.
        super().attention(qkv, metadata, cache, layer, scale, out, options)

    def sample(self, logits, vocab_size, sampling, tokens, probs=None):
        super().sample(logits, vocab_size, sampling, tokens, probs)
        self._corrupt("sample", lambda: tokens.bitwise_xor_(1))


def install(race, process_name):
    """Gives this process of a server a `Card`. Only the process of that name has the race."""

    def make(threads):
        card = Card(threads, RACES[race] if multiprocessing.current_process().name == process_name else None)
        build.DeviceTokenBuffer = card.token_buffer
        return card

    backend.CpuKernels = make
