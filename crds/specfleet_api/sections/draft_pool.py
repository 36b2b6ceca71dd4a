"""`spec.speculation.pool` and `status.pools`. A draft pool runs a draft model on pods of its own."""

from pydantic import ConfigDict, Field

from specfleet_api.base import (
    INT8_SETS_ACTIVATIONS,
    NOT_NEGATIVE,
    TOKENS_COVER_SEQS,
    ApiModel,
    BatchedTokenCount,
    GpuCount,
    HubCommit,
    ModelName,
    RankCount,
    ResourceRequirements,
    SeqCount,
    StageCount,
    cel_rules,
    parsed_default,
)
from specfleet_api.settings import Activations, Weights
from specfleet_api.units import ByteSize


class DraftPoolModelSpec(ApiModel):
    model_config = ConfigDict(json_schema_extra=cel_rules(INT8_SETS_ACTIVATIONS))

    name: ModelName
    """The draft model, named as in `model.name`. It must have the same tokenizer as the target model."""
    revision: HubCommit | None = None
    """The draft model's commit, as in `model.revision`."""
    weights: Weights = "fp8"
    """As `model.weights`, for the draft model. `int8` needs a pool on CPU."""
    activations: Activations | None = None
    """As `model.activations`, for the draft model. It does not follow the target model's."""
    kv_cache_size: ByteSize | None = Field(default=None, json_schema_extra=NOT_NEGATIVE)
    """The size of the KV cache in each rank. By default it is sized from the free memory."""
    max_context: int | None = Field(default=None, ge=2, le=2**24)
    """The longest request, in tokens, that the pool drafts for. Defaults to the draft model's own limit."""


class DraftPoolSpec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "!has(self.tensorParallel) || !has(self.gpus) || self.gpus in [0, self.tensorParallel]",
                "each GPU is a rank: leave tensorParallel out, or set gpus to 0",
            ),
            TOKENS_COVER_SEQS,
        )
    )

    model: DraftPoolModelSpec
    """The draft model."""
    replicas: int = Field(default=1, ge=0, le=100)
    """The number of replicas of the draft model. Each serves all replicas of the target model."""
    gpus: GpuCount | None = None
    """The GPUs in each pool pod. Defaults to one for each rank, or to 0 if the target model runs on CPU."""
    tensor_parallel: RankCount | None = None
    """The tensor-parallel ranks in each pool pod. Defaults to one for each GPU, and to 1 on CPU."""
    pipeline_parallel: StageCount = 1
    """The pipeline stages in each replica of the pool. Each stage is a pod."""
    max_num_seqs: SeqCount | None = None
    """The most requests that a replica of the pool drafts for at once. Defaults to 512 on a GPU, or 128 if it has
    under 32Gi, and to 32 on CPU."""
    max_num_batched_tokens: BatchedTokenCount | None = None
    """The most tokens in one step of the pool. Defaults to 2048 on a GPU and 96 on CPU, and grows with a higher
    `maxNumSeqs`."""
    resources: ResourceRequirements = parsed_default({})
    """The pool container's resources. In other respects the pool's pods follow `image` and `podTemplate`."""
    node_selector: dict[str, str] = Field(default={})
    """Replaces the node selector and the affinity of `podTemplate`, to run the pool on other hardware."""


class PoolStatus(ApiModel):
    name: str
    """The value of the `specfleet.dev/pool` label on the pool's pods."""
    revisions: list[str]
    """The revisions that get draft tokens from this pool."""
    replicas: int
    """The number of replicas that the pool should have."""
    ready_replicas: int
    """The number of replicas that are ready."""
