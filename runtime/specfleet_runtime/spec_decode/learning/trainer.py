"""Fits a recurrent head to the reservoir, a little at a time.

Traffic has no end, so the learning rate has no schedule. A moving average of the weights does the work of its decay.
Methods that are generators yield wherever the engine may go back to serving.
"""

from collections.abc import Callable, Generator, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from specfleet_runtime.loading.padding import padded_width
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.learning.reservoir import NO_SAMPLE, Reservoir, Samples
from specfleet_runtime.spec_decode.training.precision import mixed_precision
from specfleet_runtime.spec_decode.training.recurrent import Chains, RecurrentModule, RecurrentTrainee
from specfleet_runtime.spec_decode.training.target import TargetWeights

# The chains in a batch. A CPU's are few, since a request that arrives waits for a forward or a backward pass.
CPU_BATCH_SIZE = 192
GPU_BATCH_SIZE = 1024
# The share of a batch's chains that reach each level. A deeper draft token counts only if those before it are right.
SHARE_BY_LEVEL = (1.0, 0.5, 0.3, 0.2)
LEARNING_RATE = 1.5e-3
WEIGHT_DECAY = 0.1
DROPOUT_PROB = 0.1
NUM_WARMUP_STEPS = 10
AVERAGED_SHARE = 0.1  # The moving average spans this share of the steps so far,
MAX_AVERAGED_STEPS = 100  # and at most this many.
MAX_DRAWS_PER_SAMPLE = 32  # Training waits for more traffic once it has used each sample this often, on average.
NUM_SCALE_SAMPLES = 512
VOCABULARY_STEP = 512
ROWS_PER_READ = 512  # of the target's output matrix, from its checkpoint


def batch_size(device: torch.device) -> int:
    return CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE


class ChainReader:
    """Turns samples into the inputs of a head."""

    def __init__(
        self, reservoir: Reservoir, embed: Callable[[Tensor, Tensor], None], hidden_size: int, device: torch.device
    ) -> None:
        self.reservoir = reservoir
        self.device = device
        self._embed = embed
        self._hidden_size = hidden_size

    def read(self, first_samples: Samples, max_rows_by_level: list[int]) -> Chains | None:
        """Follows each sample's sequence as far as it goes. Returns None if no sample has a next."""
        paths = [first_samples]
        for _ in max_rows_by_level:
            paths.append(np.where(paths[-1] == NO_SAMPLE, NO_SAMPLE, self.reservoir.next_samples(paths[-1])))
        samples = np.stack(paths)
        samples = samples[:, samples[1] != NO_SAMPLE][:, : max_rows_by_level[0]]
        lengths = (samples[1:] != NO_SAMPLE).sum(0)
        samples = samples[:, np.argsort(-lengths, kind="stable")]  # A level takes the first rows of the one before.

        embeddings = []
        final_states = []
        for level, max_rows in enumerate(max_rows_by_level):
            num_rows = min(int((lengths > level).sum()), max_rows)
            if num_rows:
                embeddings.append(self._embeddings(samples[level, :num_rows]))
                final_states.append(self.reservoir.final_states(samples[level + 1, :num_rows]))
        return Chains(self.reservoir.final_states(samples[0]), embeddings, final_states) if embeddings else None

    def _embeddings(self, samples: Samples) -> Tensor:
        tokens = torch.from_numpy(self.reservoir.tokens(samples)).to(self.device, torch.int32)
        embeddings = torch.empty(len(tokens), padded_width(self._hidden_size), device=self.device)
        self._embed(tokens, embeddings)
        return embeddings[:, : self._hidden_size]


class OnlineTrainer:
    def __init__(
        self, config: RecurrentConfig, target: TargetWeights, reader: ChainReader, start: Mapping[str, Tensor] | None
    ) -> None:
        """It goes on from the head in `start`, if there is one. Run `follow_vocabulary` before the first step."""
        self._config = config
        self._target = target
        self._reader = reader
        self._reservoir = reader.reservoir
        self._rng = np.random.default_rng(0)
        self._batch_size = batch_size(reader.device)
        self._num_steps = 0
        self._num_draws_left = 0
        self._num_credited = 0  # the samples that have added to `_num_draws_left`

        if start is None:
            sample = reader.read(self._reservoir.begun_since(NO_SAMPLE)[-NUM_SCALE_SAMPLES:], [NUM_SCALE_SAMPLES])
            assert sample is not None
            head = RecurrentModule.untrained(config, target, sample)
        else:
            head = RecurrentModule.from_tensors(config, start, reader.device)
        self._trainee = RecurrentTrainee(head, target)
        self._parameters = dict(head.named_parameters())
        self._averages = {name: weight.detach().clone() for name, weight in self._parameters.items()}
        self._first_moments = [torch.zeros_like(weight) for weight in self._averages.values()]
        self._second_moments = [torch.zeros_like(weight) for weight in self._averages.values()]
        self._step_counts = [weight.new_zeros(()) for weight in self._averages.values()]

        # The draft vocabulary, and its rows of the target's output matrix, on the host.
        self._target_ids = np.full(config.draft_vocab_size, -1)
        self._lm_head_rows = torch.zeros(config.draft_vocab_size, config.hidden_size)

    @property
    def can_step(self) -> bool:
        num_new = self._reservoir.num_arrived - self._num_credited
        return self._num_draws_left + num_new * MAX_DRAWS_PER_SAMPLE >= self._batch_size

    def follow_vocabulary(self) -> Iterator[None]:
        """Takes the reservoir's most frequent tokens. The lowest ids fill the rest, as a tokenizer's commonest do.

        The output matrix is half of training's work, so only about as many tokens are used as the traffic has.
        """
        counts = self._reservoir.token_counts(self._config.vocab_size)
        wanted = np.argsort(-counts, kind="stable")[: self._config.draft_vocab_size]
        free_rows = np.flatnonzero(~np.isin(self._target_ids, wanted))
        self._target_ids[free_rows] = np.setdiff1d(wanted, self._target_ids)

        for start in range(0, len(free_rows), ROWS_PER_READ):
            rows = free_rows[start : start + ROWS_PER_READ]
            self._lm_head_rows[rows] = self._target.lm_head_rows(torch.from_numpy(self._target_ids[rows]))
            yield

        rows_by_id = np.argsort(self._target_ids)
        wanted_rows = rows_by_id[np.searchsorted(self._target_ids, wanted, sorter=rows_by_id)]
        num_used = (np.count_nonzero(counts) // VOCABULARY_STEP + 1) * VOCABULARY_STEP
        lm_head_rows = self._lm_head_rows[wanted_rows[:num_used]]
        self._trainee.set_vocabulary(torch.from_numpy(wanted), lm_head_rows, torch.from_numpy(counts[wanted]))
        yield

    def step(self) -> Iterator[None]:
        self._spend_draws()
        max_rows_by_level = [round(share * self._batch_size) for share in SHARE_BY_LEVEL]
        # Some draws have no next sample. With spare ones, most batches have one shape, whose plans torch caches.
        chains = self._reader.read(self._reservoir.draw(self._rng, 2 * self._batch_size), max_rows_by_level)
        if chains is None:
            yield
            return
        with torch.enable_grad(), mixed_precision(self._reader.device):
            loss = self._trainee.loss(chains, DROPOUT_PROB) / sum(max_rows_by_level)
        yield
        gradients = torch.autograd.grad(loss, list(self._parameters.values()))
        del loss, chains
        self._update(list(gradients))
        del gradients
        yield

    def export(self) -> Generator[None, None, dict[str, Tensor]]:
        """Returns the averaged head, on the host."""
        tensors = {name: tensor.cpu() for name, tensor in self._trainee.export(self._averages).items()}
        yield
        return tensors

    def _spend_draws(self) -> None:
        """Draws that were saved up count only as far as their samples are still in the reservoir."""
        num_new = self._reservoir.num_arrived - self._num_credited
        self._num_credited = self._reservoir.num_arrived
        max_draws = self._reservoir.capacity * MAX_DRAWS_PER_SAMPLE
        self._num_draws_left = min(self._num_draws_left + num_new * MAX_DRAWS_PER_SAMPLE, max_draws) - self._batch_size

    @torch.no_grad()
    def _update(self, gradients: list[Tensor]) -> None:
        """The class `AdamW` would import torch's compiler, and so stall serving for seconds."""
        self._num_steps += 1
        weights: list[Tensor] = list(self._parameters.values())
        adamw(
            weights,
            gradients,
            self._first_moments,
            self._second_moments,
            max_exp_avg_sqs=[],
            state_steps=self._step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=LEARNING_RATE * min(self._num_steps / NUM_WARMUP_STEPS, 1),
            weight_decay=WEIGHT_DECAY,
            eps=1e-8,
            maximize=False,
        )
        num_averaged_steps = min(1 + AVERAGED_SHARE * self._num_steps, MAX_AVERAGED_STEPS)
        for average, weight in zip(self._averages.values(), weights, strict=True):
            average.lerp_(weight, 1 / num_averaged_steps)
