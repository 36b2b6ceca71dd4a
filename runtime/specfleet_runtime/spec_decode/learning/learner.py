"""The engine's one way to learning. Every method is called between steps, except those that take a command."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specfleet_api.pod import StartError
from specfleet_api.settings import LearningMode
from specfleet_api.stats import LearningStats, Probes
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.spec_decode.drafters.heads.vocabulary import target_embedding
from specfleet_runtime.spec_decode.drafters.interface import TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import RecurrentDrafter
from specfleet_runtime.spec_decode.learning import snapshot
from specfleet_runtime.spec_decode.learning.memory import reservoir_capacity
from specfleet_runtime.spec_decode.learning.reservoir import Reservoir
from specfleet_runtime.spec_decode.learning.session import Pause, Slices, TrainingSession
from specfleet_runtime.spec_decode.learning.slot import DrafterSlot
from specfleet_runtime.spec_decode.learning.trainer import ChainReader
from specfleet_runtime.spec_decode.speculator import Speculator
from specfleet_runtime.spec_decode.training.target import TargetWeights

log = logging.getLogger(__name__)


class Learner:
    """Commands may come in the middle of a step, so they are only noted. `follow_commands` and `work` act on them."""

    def __init__(
        self,
        target: TargetModel,
        outputs: TargetOutputs,
        speculator: Speculator,
        configured: RecurrentDrafter | None,
        probes: Probes,
        refusal: str,
    ) -> None:
        """With a `refusal`, it stays off whatever it is told."""
        self.stats = LearningStats(refusal=refusal)
        self._target = target
        self._outputs = outputs
        self._speculator = speculator
        self._probes = probes
        self._slot = DrafterSlot(target, outputs, speculator, self.stats, configured)
        self._num_threads = torch.get_num_threads()  # A serving engine is about to lower this to 1.

        self.wanted_mode: LearningMode = "off"
        self._received: bytes | None = None
        self._unsent: bytes | None = None
        self._session: Slices | None = None

    @property
    def is_active(self) -> bool:
        return self._session is not None or self._received is not None

    def receive(self, weights: bytes) -> None:
        """Takes a drafter that was learned elsewhere or earlier. Empty `weights` stand for none."""
        self._received = weights

    def take_new_weights(self) -> bytes | None:
        """Those of the drafter in use, if training has changed it since the last call. They are empty for none."""
        weights = self._unsent
        self._unsent = None
        return weights

    def prepare(self) -> None:
        """Captures the drafter's graphs now, which would otherwise pause serving once."""
        self._slot.prepare()

    def follow_commands(self) -> None:
        mode = "off" if self.stats.refusal else self.wanted_mode
        if mode == "off":
            self._received = None
        if mode == self.stats.mode:
            return
        self.stats.mode = mode
        self._stop_training()
        with self._giving_up_on_errors():
            if mode == "train":
                self._start_training()
            elif mode == "off":
                self._unsent = None
                self._slot.clear()

    def update_stats(self) -> None:
        reservoir = self._speculator.reservoir
        self.stats.num_samples = reservoir.num_samples if reservoir else 0
        self.stats.reservoir_bytes = reservoir.num_bytes if reservoir else 0

    def work(self) -> bool:
        """Does one slice of work, which takes about as long as a short prefill. Returns whether there was any."""
        self.follow_commands()
        if not self.is_active:
            return False
        with self._giving_up_on_errors(), self._using_all_cores():
            if self._received is not None:
                self._install_received(self._received)
                return True
            return self._train_a_slice()
        return False

    def _train_a_slice(self) -> bool:
        assert self._session is not None
        started = time.perf_counter()
        if next(self._session) is Pause.NEEDS_TRAFFIC:
            return False
        self._target.token_buffer.peek()  # Wait for the device, so that the time is known.
        self.stats.train_seconds += time.perf_counter() - started
        return True

    def _install_received(self, weights: bytes) -> None:
        self._received = None
        digest = snapshot.digest_of(weights) if weights else ""
        if digest == self.stats.drafter:
            return
        received = None
        if weights:
            try:
                fingerprint = snapshot.target_fingerprint(self._target.checkpoint)
                tensors = snapshot.deserialize(weights, self._slot.config, fingerprint)
            except snapshot.BadSnapshot as error:
                self.stats.rejected = digest
                self.stats.rejection = f"The learned drafter cannot be used: {error}."
                return
            received = snapshot.Snapshot(tensors, weights, digest)

        self._unsent = None
        self._slot.install(received)
        if self._speculator.reservoir:  # Training starts again, from the new head.
            self._start_session(self._speculator.reservoir)

    def _start_training(self) -> None:
        capacity = reservoir_capacity(self._target)
        self._speculator.reservoir = Reservoir(self._target, self._outputs.final_states, capacity)
        self._start_session(self._speculator.reservoir)

    def _start_session(self, reservoir: Reservoir) -> None:
        device = self._target.model.load_config.kernels.device
        embed = target_embedding(self._target, SharedBuffers(0, device))
        reader = ChainReader(reservoir, embed, self._slot.config.hidden_size, device)
        target = TargetWeights(self._target.checkpoint)
        self._session = TrainingSession(target, reader, self._slot, self.stats, self._probes, self._publish).run()

    def _stop_training(self) -> None:
        self._session = None
        self._speculator.reservoir = None

    def _publish(self, weights: bytes) -> None:
        self._unsent = weights
        improvement = self.stats.improvement
        if improvement:
            log.info("A learned drafter is in use, with an acceptance of %.3f", improvement.acceptance_after)
        else:
            log.info("The learned drafter gave way to the one before it")

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """Serving goes on without learning if memory runs out, or the model's files can no longer be read."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError, OSError, StartError) as error:
            self._stop_training()
            self._received = None
            self.stats.refusal = f"Learning has stopped, after this error: {error!r:.200}"
            log.warning("%s", self.stats.refusal)

    @contextmanager
    def _using_all_cores(self) -> Iterator[None]:
        num_serving_threads = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)
        try:
            yield
        finally:
            torch.set_num_threads(num_serving_threads)
