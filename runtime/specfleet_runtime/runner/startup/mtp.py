"""Loads a model's MTP layer on every rank, or decides on every rank to do without it."""

import logging

from specfleet_api.pod import StartError
from specfleet_api.settings import EngineSettings
from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.models.interface import Model
from specfleet_runtime.models.mtp import MtpModel
from specfleet_runtime.models.partition import MtpPartition
from specfleet_runtime.models.transformer import GIB, Transformer
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.startup.cache_size import check_room_beside_mtp

log = logging.getLogger(__name__)


def load_mtp(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    model: Model,
    limits: BatchLimits,
    load_config: LoadConfig,
    process_group: ProcessGroup | None,
) -> MtpModel | None:
    """Returns None if the layer is not wanted, or if it is only a default and cannot be used."""
    wanted = [drafter for drafter in settings.drafters if drafter.type == "mtp"]
    if not wanted:
        return None
    if len(wanted) > 1:
        raise StartError("The mtp drafter may be named only once.")

    assert isinstance(model, Transformer)
    config = model.partition.architecture.mtp
    is_optional = wanted[0].is_optional
    if config is None and is_optional:
        return None
    if config is None:
        raise StartError(f"The mtp drafter cannot be used, since model {checkpoint.name!r} has no MTP layer.")

    obstacle = None
    if not config.is_among(checkpoint.prediction_tensor_names()):
        obstacle = f"the files of model {checkpoint.name!r} lack its MTP layer ({config.projection})"
    elif settings.pipeline_parallel > 1:
        obstacle = "it does not work with a pipeline"
    if obstacle and not is_optional:
        raise StartError(f"The mtp drafter cannot be used, since {obstacle}.")
    if obstacle:
        log.info("Serving without the mtp drafter, since %s.", obstacle)
        return None

    mtp = None
    partition = MtpPartition(config, model.partition.architecture, load_config.shard, model.partition.formats)
    try:
        _check_memory(partition, checkpoint, load_config)
        if is_optional:  # A default must not stop a server that would start without it.
            num_local_ranks = process_group.num_local_ranks if process_group else 1
            check_room_beside_mtp(settings, model, limits, partition, num_local_ranks)
        mtp = MtpModel(config, model, checkpoint, load_config)
    except StartError as error:
        if not is_optional:
            raise
        log.warning("Serving without the mtp drafter, which would lead to this error: %s", error)

    # The ranks have the same files, but one may have less memory left.
    if process_group and not process_group.all_reduce_min(int(mtp is not None)):
        return None
    return mtp


def _check_memory(partition: MtpPartition, checkpoint: Checkpoint, load_config: LoadConfig) -> None:
    assert load_config.get_free_bytes is not None
    free_bytes = load_config.get_free_bytes()
    if partition.weight_bytes > free_bytes:
        raise checkpoint.load_error(
            f"its MTP layer needs {partition.weight_bytes / GIB:.2f} GiB, "
            f"and the model leaves {max(free_bytes, 0) / GIB:.2f} GiB"
        )
