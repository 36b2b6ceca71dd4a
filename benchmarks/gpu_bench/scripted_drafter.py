"""A draft model that really runs, and whose draft tokens are then replaced so that they are right at set rates.

Random weights agree on nothing. So the target model first generates each output without drafts. Each position of that
output is then chosen to be a hit, where the drafter names the true token, or a miss. The target model, the planner and
the acceptance rule are untouched.
"""

import random

import torch
from torch import Tensor

from specfleet_api.settings import DrafterSettings
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.sequence import NO_SHIFT, Sequence
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.drafters.model import ModelDrafter
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN

ACCEPTANCE_RATE = 0.7  # This is the share of positions at which the first child is right. No other child ever is.
SCRIPTED_NOTE = f"acceptance is scripted at {ACCEPTANCE_RATE}"


def scripted_children(output: list[int], vocab_size: int, seed: int) -> list[list[int]]:
    """Distinct tokens for each position. Hits are dealt and not drawn, so that a short output has the exact rate."""
    num_hits = round(ACCEPTANCE_RATE * len(output))
    hit_positions = set(random.Random(seed).sample(range(len(output)), num_hits))
    children = []
    for position, token in enumerate(output):
        first_child = token if position in hit_positions else token + 1
        children.append([(first_child + rank) % vocab_size for rank in range(NUM_CHILDREN)])
    return children


class ScriptedDrafter(ModelDrafter):
    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        super().__init__(settings, target)
        target.token_buffer.async_output = True  # The toy sizes draft as a GPU does.
        self.num_passes = 0
        self._vocab_size = target.model.vocab_size

        device = target.model.load_config.kernels.device
        # Every script, end to end, as [positions, NUM_CHILDREN]. The first row serves the sequences that have none.
        self._scripts = torch.arange(NUM_CHILDREN, dtype=torch.int32, device=device)[None]
        self._start_by_prompt: dict[tuple[int, ...], int] = {}
        self._start_by_sequence: dict[Sequence, int | None] = {}
        max_num_logits = target.limits.max_num_logits
        self._lookups = StagingBuffer(device, indices=max_num_logits, shifts=max_num_logits)

    def learn(self, prompt: list[int], output: list[int]) -> None:
        """From now on, a request with this prompt gets scripted drafts of this output."""
        filler = [list(range(NUM_CHILDREN))]
        script = filler * len(prompt) + scripted_children(output, self._vocab_size, seed=prompt[0])
        script += filler * (2 * MAX_SPAN_ROWS)  # A probe or an overlapped step may look past the end.
        self._start_by_prompt[tuple(prompt)] = len(self._scripts)
        self._scripts = torch.cat([self._scripts, self._scripts.new_tensor(script)])

    def add_sequence(self, sequence: Sequence) -> None:
        super().add_sequence(sequence)
        prompt = tuple(sequence.tokens[: sequence.num_prompt_tokens])
        self._start_by_sequence[sequence] = self._start_by_prompt.get(prompt)

    def remove_sequence(self, sequence: Sequence) -> None:
        super().remove_sequence(sequence)
        del self._start_by_sequence[sequence]

    def sample(self, batch: InputBatch) -> Tensor:
        """Adds a look-up on the device, which alone knows the positions of an overlapped step. It does not wait."""
        children = super().sample(batch)
        self.num_passes += 1

        host = self._lookups.host
        host["indices"][:] = 0
        host["shifts"][:] = 0
        for row, (sequence, position) in enumerate(batch.sample_positions):
            script_start = self._start_by_sequence[sequence]
            if script_start is not None:
                host["indices"][row] = script_start + position
                host["shifts"][row] = batch.sample_shifts.get(row, NO_SHIFT).placeholder
        self._lookups.send()

        indices = self._lookups.device["shifts"][: len(children)]
        self._target.token_buffer.resolve_on_device(indices)
        indices.add_(self._lookups.device["indices"][: len(children)])
        return torch.index_select(self._scripts, 0, indices, out=children)
