"""Drafts with an EAGLE-3 head."""

from functools import partial

from torch import Tensor

from specfleet_api.settings import DrafterSettings
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.models.partition import HEAD_KV_CACHE_DTYPE
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.eagle3.model import TENSOR_PREFIXES, Eagle3Model
from specfleet_runtime.spec_decode.drafters.heads.autoregressive import AutoregressiveDrafter
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import MODEL_WEIGHT_FILES, HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.heads.ops import DraftVocabSampler
from specfleet_runtime.spec_decode.drafters.interface import Drafter, TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN


class Eagle3Drafter(AutoregressiveDrafter):
    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        return cls(settings, target)

    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        checkpoint = HeadCheckpoint(settings, MODEL_WEIGHT_FILES, TENSOR_PREFIXES)
        self._model = Eagle3Model(checkpoint, target)
        super().__init__(target, self._model.hidden_state_layers, self._model.input_states, self._model.output_norm)
        self.hub_commits = checkpoint.commits
        self.page_bytes = page_bytes(self._model.kv_cache_specs(HEAD_KV_CACHE_DTYPE))

        self._kernels = self._model.load_config.kernels
        self._sampler = DraftVocabSampler(self._model.target_ids, target)
        self._projection_graphs = BucketedGraphs(self._kernels, self._project, len(self._pass_inputs))
        self._norm_scratch = self._pass_inputs.float() if self._model.input_norm else None

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> CacheStorage:
        self.read_from(outputs)
        target = self._target
        self._graph_runner = GraphRunner(
            model=self._model,
            token_buffer=target.token_buffer,
            limits=target.limits,
            num_pages=num_pages,
            kv_cache_dtype=HEAD_KV_CACHE_DTYPE,
            vocab_size=len(self._model.target_ids),
            num_candidates=NUM_CHILDREN,
            memory=outputs.page_memory,
        )
        self._graph_runner.warm()
        self._projection_graphs.warm()
        self._sampler.warm()
        return self._graph_runner.cache

    def launch_on_hidden_states(self, batch: InputBatch) -> None:
        self._projection_graphs(batch.num_tokens)
        self._graph_runner.launch(batch)

    def sample(self, batch: InputBatch) -> tuple[Tensor, Tensor]:
        return self._sampler.sample(self._graph_runner.logits, batch.sample_positions, batch.sample_shifts)

    def run_overhead(self, num_rows: int) -> None:
        super().run_overhead(num_rows)
        self.sample(InputBatch(sample_positions=[(Sequence([], SamplingParams()), 0)] * num_rows))

    def _project(self, num_rows: int) -> None:
        hidden_states = self._pass_inputs[:num_rows]
        if self._model.input_norm:
            self._kernels.run_torch_op(partial(self._norm_in_place, hidden_states))
        self._model.project(hidden_states.flatten(1))

    def _norm_in_place(self, hidden_states: Tensor) -> None:
        assert self._model.input_norm and self._norm_scratch is not None
        as_float32 = self._norm_scratch[: len(hidden_states)].copy_(hidden_states)
        hidden_states.copy_(self._model.input_norm(as_float32))
