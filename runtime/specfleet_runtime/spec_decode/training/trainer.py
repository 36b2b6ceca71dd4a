"""The training loop. A step's batch follows from the seed and its number, so a checkpoint needs no random state."""

import math
import pickle
import random
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.spec_decode.training import storage
from specfleet_runtime.spec_decode.training.corpus import StoredCompletion
from specfleet_runtime.spec_decode.training.precision import has_bf16, mixed_precision
from specfleet_runtime.spec_decode.training.progress import LogFunction, ProgressLog
from specfleet_runtime.spec_decode.training.settings import DataSettings, FitSettings, TrainingError
from specfleet_runtime.spec_decode.training.students import Student

WARMUP_SHARE = 0.03  # The learning rate rises for this share of the steps, and falls through the rest.
VECTOR_LR_SCALE = 0.25  # AdamW's learning rate for norms and biases, as a share of Muon's for matrices
MICRO_BATCH_TOKENS = 2048  # the most completion tokens whose activations are held at once
MIN_SAVE_INTERVAL_SECONDS = 10.0
MAX_SAVE_TIME_SHARE = 0.05  # Checkpoints are spaced to take no more of the time than this.


class Trainer:
    def __init__(
        self, student: Student, settings: FitSettings, data_settings: DataSettings, checkpoint_path: Path
    ) -> None:
        self._student = student
        self._settings = settings
        self._data_settings = data_settings
        self._checkpoint_path = checkpoint_path

        trainable = [weight for weight in student.parameters() if weight.requires_grad]
        self._device = trainable[0].device
        if has_bf16(self._device):
            for weight in student.parameters():
                if not weight.requires_grad:  # Otherwise autocast would convert it for every product.
                    weight.data = weight.data.bfloat16()

        matrices = [weight for weight in trainable if weight.ndim == 2]
        vectors = [weight for weight in trainable if weight.ndim == 1]
        # Three rounds of orthogonalisation, not five, since at these batch sizes they cost as much as the gradient.
        muon = torch.optim.Muon(matrices, weight_decay=0.1, momentum=0.9, ns_steps=3)
        adamw = torch.optim.AdamW(vectors, weight_decay=0, betas=(0.9, 0.99))
        self._peak_learning_rates = {muon: settings.learning_rate, adamw: settings.learning_rate * VECTOR_LR_SCALE}
        self._checkpointed: list[Student | torch.optim.Optimizer] = [student, muon, adamw]

    def fit(self, completions: list[StoredCompletion], log: LogFunction) -> None:
        first_step = self._restore()
        num_steps = self._settings.epochs * cdiv(len(completions), self._settings.batch)
        progress = ProgressLog(log, "Training steps", first_step, num_steps)
        next_save_at = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS
        for step, batch in islice(enumerate(self._batches(completions)), first_step, None):
            warmup = (step + 1) / (WARMUP_SHARE * num_steps)
            decay = 1 - step / num_steps
            loss = self._step(batch, learning_rate_scale=min(warmup, decay))
            if not math.isfinite(loss):
                raise TrainingError(f"The loss became {loss} at step {step + 1}: try a lower learning rate.")

            now = time.monotonic()
            if now >= next_save_at:
                self._save(num_steps_done=step + 1)
                save_seconds = time.monotonic() - now
                next_save_at = time.monotonic() + max(MIN_SAVE_INTERVAL_SECONDS, save_seconds / MAX_SAVE_TIME_SHARE)
            progress.advance(f"loss {loss:.3f}")

    def _batches(self, completions: list[StoredCompletion]) -> Iterator[list[StoredCompletion]]:
        rng = random.Random(self._data_settings.seed)
        steps_per_epoch = cdiv(len(completions), self._settings.batch)
        for _ in range(self._settings.epochs):
            shuffled = rng.sample(completions, len(completions))
            for step in range(steps_per_epoch):
                yield shuffled[step::steps_per_epoch]

    def _step(self, batch: list[StoredCompletion], learning_rate_scale: float) -> float:
        """Returns the mean loss of a position."""
        num_positions = sum(completion.num_tokens - 1 for completion in batch)
        micro_batch_size = max(MICRO_BATCH_TOKENS // self._data_settings.max_tokens, 1)
        total_loss = 0.0
        for start in range(0, len(batch), micro_batch_size):
            micro_batch = batch[start : start + micro_batch_size]
            with mixed_precision(self._device):
                loss = torch.stack([self._student.loss(completion) for completion in micro_batch]).sum()
            (loss / num_positions).backward()
            total_loss += loss.item()

        for optimizer, peak_learning_rate in self._peak_learning_rates.items():
            optimizer.param_groups[0]["lr"] = peak_learning_rate * learning_rate_scale
            optimizer.step()
            optimizer.zero_grad()
        return total_loss / num_positions

    def _save(self, num_steps_done: int) -> None:
        states = [component.state_dict() for component in self._checkpointed]
        with storage.atomic_write(self._checkpoint_path) as file:
            torch.save((num_steps_done, states), file)

    def _restore(self) -> int:
        """Returns the number of steps that are already done."""
        if not self._checkpoint_path.exists():
            return 0
        try:
            num_steps_done, states = torch.load(self._checkpoint_path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise TrainingError(f"{self._checkpoint_path} is damaged. Delete it, and training starts over.") from None
        for component, state in zip(self._checkpointed, states, strict=True):
            component.load_state_dict(state)
        return num_steps_done
