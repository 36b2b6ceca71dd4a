"""Drafts with the model's own multi-token prediction (MTP) layer, which `models/mtp.py` runs."""

from torch import Tensor

from specfleet_api.settings import DrafterSettings
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.models.mtp import MtpModel
from specfleet_runtime.models.partition import HEAD_KV_CACHE_DTYPE
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.spec_decode.drafters.heads.autoregressive import AutoregressiveDrafter
from specfleet_runtime.spec_decode.drafters.heads.ops import InPlaceRMSNorm
from specfleet_runtime.spec_decode.drafters.interface import Drafter, TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN


def mtp_page_bytes(target: TargetModel) -> int:
    return page_bytes(target.mtp.kv_cache_specs(HEAD_KV_CACHE_DTYPE)) if target.mtp else 0


def start_mtp_runner(target: TargetModel, num_pages: int, page_memory: Tensor | None) -> GraphRunner:
    """Every tensor rank must call this at the same point of its start-up, since warming makes collective calls."""
    graph_runner = target.create_mtp_runner(
        model=target.mtp,
        token_buffer=target.token_buffer,
        limits=target.limits,
        num_pages=num_pages,
        kv_cache_dtype=HEAD_KV_CACHE_DTYPE,
        vocab_size=target.model.vocab_size,
        num_candidates=NUM_CHILDREN,
        memory=page_memory,
    )
    graph_runner.warm()
    return graph_runner


class MtpDrafter(AutoregressiveDrafter):
    """Every tensor rank runs its part of the layer, so the engine's start-up loads that along with the target."""

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        assert target.mtp is not None
        return cls(target.mtp, target)

    def __init__(self, model: MtpModel, target: TargetModel) -> None:
        output_norm = InPlaceRMSNorm(model.final_norm_weight, model.rms_norm_eps, target)
        super().__init__(target, (target.model.layer_indices.stop,), model.input_states, output_norm)
        self._target_norm = InPlaceRMSNorm(model.target_norm_weight, model.rms_norm_eps, target)
        kernels = model.load_config.kernels
        self._input_graphs = BucketedGraphs.of_torch_ops(kernels, self._norm_target_states, len(self._pass_inputs))
        self.page_bytes = mtp_page_bytes(target)

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> CacheStorage:
        self.read_from(outputs)
        self._graph_runner = start_mtp_runner(self._target, num_pages, outputs.page_memory)
        self._input_graphs.warm()
        return self._graph_runner.cache

    def launch_on_hidden_states(self, batch: InputBatch) -> None:
        self._input_graphs(batch.num_tokens)
        self._graph_runner.launch(batch)

    def _norm_target_states(self, num_rows: int) -> None:
        self._target_norm(self._input_states[:num_rows].copy_(self._pass_inputs[:num_rows, 0]))
