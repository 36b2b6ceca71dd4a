"""What is measured: the real shapes, and toy ones that take the same code through a CPU in seconds."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner: int
    heads: int
    head_dim: int
    kv_heads: int = 8
    vocab: int = 128_256
    context: int = 131_072

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a layer's products."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "output": (self.width, self.heads * self.head_dim),
            "gate_up": (2 * self.inner, self.width),
            "down": (self.width, self.inner),
        }


@dataclass(frozen=True)
class Mixture:
    name: str
    width: int
    inner: int
    experts: int
    chosen: int


@dataclass(frozen=True)
class Sizes:
    device: Literal["cpu", "cuda"] = "cuda"
    small: Shape = Shape("Llama-3.2-1B", layers=16, width=2048, inner=8192, heads=32, head_dim=64)
    medium: Shape = Shape("Llama-3.1-8B", layers=32, width=4096, inner=14336, heads=32, head_dim=128)
    large: Shape = Shape("Llama-70B", layers=80, width=8192, inner=28672, heads=64, head_dim=128)
    mixtures: tuple[Mixture, ...] = (
        Mixture("Mixtral-8x7B", width=4096, inner=14336, experts=8, chosen=2),
        Mixture("Qwen3-30B-A3B", width=2048, inner=768, experts=128, chosen=8),
    )
    rotation: int = 1 << 30  # the fewest bytes that are read before any is read again
    timing_seconds: float = 0.02  # of one sample
    batches: tuple[tuple[int, int], ...] = ((1, 32_768), (32, 2048))  # sequences, and tokens in each
    nodes: tuple[int, ...] = (1, 6, 16)
    few_rows: tuple[int, ...] = (1, 4, 16)
    all_rows: tuple[int, ...] = (1, 16, 128, 512, 2048)
    cache_bytes: int = 1 << 30
    prompt: int = 128
    answer: int = 512
    compared: int = 48  # tokens of each answer whose logits are compared
    batch: int = 8


REAL = Sizes()
_TOY = Shape("toy small", layers=1, width=64, inner=128, heads=4, head_dim=64, kv_heads=2, vocab=512, context=1024)
TOY = Sizes(
    device="cpu",
    small=_TOY,
    medium=replace(_TOY, name="toy medium", layers=2),
    large=replace(_TOY, name="toy large", layers=3),
    mixtures=(Mixture("toy mixture", width=128, inner=128, experts=4, chosen=2),),
    rotation=1 << 18,
    timing_seconds=0.0,
    batches=((3, 256),),
    nodes=(1, 6),
    few_rows=(1, 16),
    all_rows=(1, 32),
    cache_bytes=4 << 20,
    prompt=60,
    answer=100,
    compared=20,
    batch=3,
)
