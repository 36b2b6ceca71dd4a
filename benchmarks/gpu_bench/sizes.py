"""What is measured: the real shapes, and toy ones that take the same code through a CPU in seconds."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

GIB = 1 << 30


@dataclass(frozen=True)
class ModelShape:
    name: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    head_dim: int
    num_kv_heads: int = 8
    vocab_size: int = 128_256
    max_model_len: int = 131_072

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The numbers of outputs and inputs of a layer's products."""
        return {
            "qkv": ((self.num_heads + 2 * self.num_kv_heads) * self.head_dim, self.hidden_size),
            "output": (self.hidden_size, self.num_heads * self.head_dim),
            "gate_up": (2 * self.intermediate_size, self.hidden_size),
            "down": (self.hidden_size, self.intermediate_size),
        }


@dataclass(frozen=True)
class MoeShape:
    name: str
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int


class AttentionBatch(NamedTuple):
    num_seqs: int
    seq_len: int


@dataclass(frozen=True)
class StreamLoad:
    """A fixed number of streams, in each of which a new request arrives as soon as the last has ended."""

    num_streams: int
    prompt_len: int
    output_len: int


LLAMA_1B = ModelShape(
    "Llama-3.2-1B", num_layers=16, hidden_size=2048, intermediate_size=8192, num_heads=32, head_dim=64
)
LLAMA_8B = ModelShape(
    "Llama-3.1-8B", num_layers=32, hidden_size=4096, intermediate_size=14336, num_heads=32, head_dim=128
)
LLAMA_70B = ModelShape(
    "Llama-70B", num_layers=80, hidden_size=8192, intermediate_size=28672, num_heads=64, head_dim=128
)
# An EAGLE-3 head is also one layer of its target's width.
ONE_LAYER_DRAFTER = replace(LLAMA_8B, name="one-layer drafter", num_layers=1)
ONE_LONG_PROMPT = AttentionBatch(num_seqs=1, seq_len=8192)


@dataclass(frozen=True)
class BenchSizes:
    device: Literal["cpu", "cuda"] = "cuda"
    small: ModelShape = LLAMA_1B
    medium: ModelShape = LLAMA_8B
    large: ModelShape = LLAMA_70B
    drafter: ModelShape = ONE_LAYER_DRAFTER
    moe_shapes: tuple[MoeShape, ...] = (
        MoeShape("Mixtral-8x7B", hidden_size=4096, intermediate_size=14336, num_experts=8, top_k=2),
        MoeShape("Qwen3-30B-A3B", hidden_size=2048, intermediate_size=768, num_experts=128, top_k=8),
    )

    # These are for single kernels.
    rotation_bytes: int = GIB  # At least this many are read before any is read again.
    sample_seconds: float = 0.02
    decode_batches: tuple[AttentionBatch, ...] = (AttentionBatch(1, 32_768), AttentionBatch(32, 2048))
    prefill_batch: AttentionBatch = ONE_LONG_PROMPT
    num_prefill_layers: int = 32  # A pass shares one work list between its layers, so this many are timed together.
    tree_sizes: tuple[int, ...] = (1, 6, 16)
    decode_row_counts: tuple[int, ...] = (1, 4, 16)
    all_row_counts: tuple[int, ...] = (1, 16, 128, 512, 2048)
    latent_heads: tuple[int, int] = (16, 512)  # DeepSeek-V3's heads on one of eight ranks, and its latent's width
    gated_delta_heads: tuple[int, int, int] = (16, 48, 128)  # Qwen3.5-27B's key heads, value heads and their width
    gated_delta_decodes: tuple[tuple[int, int], ...] = ((1, 1), (64, 1), (64, 4))  # sequences, and the rows of each

    # These are for the engine with up to 64 streams.
    cache_bytes: int = 4 * GIB
    prompt_len: int = 128
    output_len: int = 512
    speculative_load: StreamLoad = StreamLoad(num_streams=64, prompt_len=128, output_len=512)
    num_compared_tokens: int = 48  # of each output whose logits are compared
    num_compared_seqs: int = 8

    # These are for the engine under full load. Without a size, the KV cache takes all the memory that is left.
    full_cache_bytes: int | None = None
    full_num_batched_tokens: int = 8192
    balanced_load: StreamLoad = StreamLoad(num_streams=512, prompt_len=1000, output_len=1000)
    prefill_heavy_load: StreamLoad = StreamLoad(num_streams=256, prompt_len=2048, output_len=128)


REAL = BenchSizes()

_TOY_SHAPE = ModelShape(
    "toy small",
    num_layers=1,
    hidden_size=64,
    intermediate_size=128,
    num_heads=4,
    head_dim=64,
    num_kv_heads=2,
    vocab_size=512,
    max_model_len=1024,
)
TOY = BenchSizes(
    device="cpu",
    small=_TOY_SHAPE,
    medium=replace(_TOY_SHAPE, name="toy medium", num_layers=2),
    large=replace(_TOY_SHAPE, name="toy large", num_layers=3),
    drafter=replace(_TOY_SHAPE, name="toy drafter"),
    moe_shapes=(MoeShape("toy mixture", hidden_size=128, intermediate_size=128, num_experts=4, top_k=2),),
    rotation_bytes=1 << 18,
    sample_seconds=0.0,
    decode_batches=(AttentionBatch(3, 256),),
    prefill_batch=AttentionBatch(2, 128),
    num_prefill_layers=2,
    tree_sizes=(1, 6),
    decode_row_counts=(1, 16),
    all_row_counts=(1, 32),
    latent_heads=(3, 128),
    gated_delta_heads=(1, 2, 64),
    gated_delta_decodes=((3, 2),),
    cache_bytes=4 << 20,
    prompt_len=60,
    output_len=100,
    speculative_load=StreamLoad(num_streams=4, prompt_len=10, output_len=40),
    num_compared_tokens=20,
    num_compared_seqs=3,
    full_cache_bytes=8 << 20,
    full_num_batched_tokens=256,
    balanced_load=StreamLoad(num_streams=16, prompt_len=20, output_len=20),
    prefill_heavy_load=StreamLoad(num_streams=8, prompt_len=70, output_len=8),
)
