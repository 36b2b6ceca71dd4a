"""What a checkpoint's multi-token prediction (MTP) layer is made of, under the two namings that are published."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, LinearSpec, MatrixSpec


@dataclass(frozen=True)
class MtpConfig:
    """A projection of the next token's embedding and the model's output, each after a norm, and then a decoder layer.

    It uses the model's own embedding table and LM head. The names here are full ones, without suffixes such as
    `.weight`.
    """

    layer: DecoderLayerConfig
    layer_prefix: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str

    @classmethod
    def as_extra_layer(cls, layer: DecoderLayerConfig, num_hidden_layers: int) -> Self:
        """DeepSeek-V3's naming, in which it is one more of the model's layers."""
        prefix = f"model.layers.{num_hidden_layers}"
        return cls(
            layer,
            layer_prefix=prefix,
            projection=f"{prefix}.eh_proj",
            embedding_norm=f"{prefix}.enorm",
            hidden_norm=f"{prefix}.hnorm",
            final_norm=f"{prefix}.shared_head.norm",
        )

    @classmethod
    def under_mtp_prefix(cls, layer: DecoderLayerConfig) -> Self:
        """Qwen3-Next's naming, in which all its tensors are under `mtp.`."""
        return cls(
            layer,
            layer_prefix="mtp.layers.0",
            projection="mtp.fc",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            final_norm="mtp.norm",
        )

    def is_among(self, tensor_names: Iterable[str]) -> bool:
        """Many configs declare a layer that was never published, or that a fine-tune or a quantiser left out."""
        return any(name.startswith(f"{self.projection}.") for name in tensor_names)

    def projection_halves(self) -> list[LinearSpec]:
        """The columns for the embedding, and those for the hidden state. Neither is split over ranks."""
        size = self.layer.hidden_size
        return [
            LinearSpec((MatrixSpec(self.projection, size, 2 * size, INPUT_AXIS, range(start, start + size)),))
            for start in (0, size)
        ]
