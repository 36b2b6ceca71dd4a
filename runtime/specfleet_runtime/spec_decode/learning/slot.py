"""The place of the learned drafter among the engine's drafters."""

from specfleet_api.stats import LearningStats
from specfleet_runtime.spec_decode.drafters.interface import TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import RecurrentDrafter, config_for
from specfleet_runtime.spec_decode.learning.snapshot import Snapshot
from specfleet_runtime.spec_decode.speculator import Speculator


class DrafterSlot:
    """Its methods are called between steps. If the settings name a recurrent head, the slot starts out with that."""

    def __init__(
        self,
        target: TargetModel,
        outputs: TargetOutputs,
        speculator: Speculator,
        stats: LearningStats,
        configured: RecurrentDrafter | None,
    ) -> None:
        self.config = configured.config if configured else config_for(target)
        self._target = target
        self._outputs = outputs
        self._speculator = speculator
        self._stats = stats
        self._drafter = configured
        self._initial = Snapshot(configured.loaded_tensors) if configured and configured.loaded_tensors else None
        self.incumbent = self._initial

    def prepare(self) -> RecurrentDrafter:
        """Allocates the drafter and captures its graphs, unless that is done. Every later head reuses them."""
        if self._drafter is None:
            drafter = RecurrentDrafter(self.config, self._target)
            drafter.allocate(num_pages=0, outputs=self._outputs)
            self._drafter = drafter
        return self._drafter

    def install(self, snapshot: Snapshot | None) -> None:
        """None stands for what the engine started with."""
        snapshot = snapshot or self._initial
        if snapshot is self.incumbent:
            return
        drafter = self.prepare()
        if snapshot is None:
            self._speculator.remove_drafter(drafter)
        else:
            drafter.set_weights(snapshot.tensors)
        if self.incumbent is None:
            self._speculator.add_drafter(drafter)

        self.incumbent = snapshot
        self._stats.drafter = snapshot.digest if snapshot else ""
        self._stats.improvement = snapshot.improvement if snapshot else None

    def clear(self) -> None:
        """Drops all that was learned, and the memory that it took."""
        self.install(None)
        if self._initial is None:
            self._drafter = None
