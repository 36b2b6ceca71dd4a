"""A model that is being planned for, of which only the configuration is at hand."""

from functools import cached_property
from pathlib import Path

from specfleet_api.settings import Activations
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.checkpoint import CONFIG_FILE, CheckpointConfig
from specfleet_runtime.loading.config import Shard
from specfleet_runtime.loading.folder import cannot_load
from specfleet_runtime.loading.quantization.registry import choose_activations, declared_formats, format_for_setting
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.loading.safetensors_files import INDEX_FILE
from specfleet_runtime.models import registry
from specfleet_runtime.models.formats import ModelFormats
from specfleet_runtime.models.partition import ModelPartition, MtpPartition
from specfleet_runtime.sizing.devices import DeviceProfile

WHOLE_MODEL = Shard()


class PlannedModel:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        weights: str = "checkpoint",
        adapter: str | None = None,
        adapter_revision: str | None = None,
    ) -> None:
        """`name` is a hub name, a URL, a folder or a config file. `weights` is as `--weights` gives it."""
        path = Path(name).expanduser()
        self.name = name
        self.is_local = path.exists()
        if not self.is_local and path.suffix == ".json" and not hub.URL_SCHEME.match(name):
            raise cannot_load(name, "there is no such file")

        if path.is_file():
            checkpoint = CheckpointConfig(name, path.parent, config_file=path.name)
        else:
            checkpoint = CheckpointConfig(name, hub.fetch(name, revision, weights=False).folder)
        # A manifest expects a local model in a folder of this name.
        self.folder_name = (
            path.stem if path.is_file() and path.name != CONFIG_FILE else checkpoint.folder.resolve().name
        )

        if adapter is not None:
            checkpoint.attach_adapter(adapter, adapter_revision)
        self.adapter = checkpoint.adapter
        self.adapter_revision = adapter_revision

        self._checkpoint = checkpoint
        self._revision = revision
        self.architecture = registry.describe(checkpoint)
        self.formats = ModelFormats(self.architecture, declared_formats(checkpoint), format_for_setting(weights))

    @property
    def requested_format(self) -> WeightFormat:
        return self.formats.requested

    @cached_property
    def has_mtp(self) -> bool:
        """The weights' index says whether a declared layer was published. With no index, the config is believed."""
        if self.architecture.mtp is None:
            return False
        if not self.is_local:
            hub.fetch(self.name, self._revision, weights=True, patterns=[INDEX_FILE])
        tensor_names = self._checkpoint.indexed_tensor_names()
        return tensor_names is None or self.architecture.mtp.is_among(tensor_names)

    def mtp_partitions(self, tp_size: int) -> list[ModelPartition]:
        """For each tensor rank."""
        mtp = self.architecture.mtp
        assert mtp is not None
        return [
            MtpPartition(mtp, self.architecture, Shard(tp_rank, tp_size), self.formats) for tp_rank in range(tp_size)
        ]

    def activations_on(self, device: DeviceProfile, setting: Activations | None = None) -> Activations:
        return choose_activations(setting, self.formats.declared, self.requested_format, device.multiplies_fp8)

    def partition(self, shard: Shard = WHOLE_MODEL) -> ModelPartition:
        return ModelPartition(self.architecture, shard, self.formats)

    def partitions(self, tp_size: int = 1, pp_size: int = 1) -> list[list[ModelPartition]]:
        """For each pipeline stage, the partition of each of its tensor ranks."""
        return [
            [self.partition(Shard(tp_rank, tp_size, pp_rank, pp_size)) for tp_rank in range(tp_size)]
            for pp_rank in range(pp_size)
        ]
