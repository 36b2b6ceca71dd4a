"""A recurrent head as a torch module, and the loss from which it learns, in `specfleet train` and from live traffic.

    state = hidden_proj(the target's last hidden state at the position that chose the last token)
    for each level:
        state = state_proj(norm(state)) + token_proj(the target's embedding of the last token)
        state = state + mlp(norm(state))
        logits = lm_head(norm(state))

The output matrix is not learnt row by row. It is the target's, cut to the draft vocabulary, after `output_proj`. So a
token that training seldom saw still gets a sensible logit, and the vocabulary can change while the head learns.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, linear, pad, rms_norm, silu

from specfleet_runtime.spec_decode.drafters.recurrent.config import NORM_EPS, RecurrentConfig
from specfleet_runtime.spec_decode.training import storage
from specfleet_runtime.spec_decode.training.precision import has_bf16
from specfleet_runtime.spec_decode.training.target import TargetWeights

# The head learns a sharpened distribution, since most requests are greedy or sample below a temperature of 1.
TEACHER_TEMPERATURE = 0.7
MIN_SCALE = 0.02  # This is added to each channel's deviation, so that a constant channel is not magnified.
UNSEEN_TOKEN_COUNT = 0.5
IMPOSSIBLE_LOGIT = -1e4


class Chains(NamedTuple):
    """Runs of the target's output, from which a head learns to draft.

    Each list has an item for each level. Row r of one level continues row r of the level before, which may have more.
    """

    hidden_states: Tensor  # the last layer's output, from which the target chose each chain's first token
    embeddings: list[Tensor]  # of the token that the level is fed
    final_states: list[Tensor]  # the last layer's output at that token, which says what follows it


class ChannelScaler(nn.Module):
    """A model's channels differ in scale a hundredfold, which one learning rate could not serve."""

    means: Tensor
    scales: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(size))
        self.register_buffer("scales", torch.ones(size))

    def fit(self, samples: Tensor) -> None:
        scales, means = torch.std_mean(_norm(samples), dim=0, correction=0)
        self.means.copy_(means.bfloat16())  # They are stored in BF16, so training uses those very values.
        self.scales.copy_((scales + MIN_SCALE).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return _norm(x).sub_(self.means).div_(self.scales)


class RecurrentModule(nn.Module):
    """Its state dict is what a recurrent head stores."""

    target_ids: Tensor  # for each id of the draft vocabulary
    lm_head_weight: Tensor
    lm_head_bias: Tensor
    output_scale: Tensor  # a typical channel's deviation in the target's normed final state

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__()
        self.config = config
        self.hidden_scaler = ChannelScaler(config.hidden_size)
        self.hidden_proj = nn.Linear(config.hidden_size, config.state_size, bias=False)
        self.token_scaler = ChannelScaler(config.hidden_size)
        self.token_proj = nn.Linear(config.hidden_size, config.state_size)
        self.state_proj = nn.Linear(config.state_size, config.state_size, bias=False)
        self.gate_up_proj = nn.Linear(config.state_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.state_size, bias=False)
        self.output_proj = nn.Linear(config.state_size, config.hidden_size, bias=False)
        self.register_buffer("target_ids", torch.arange(config.draft_vocab_size))
        self.register_buffer("lm_head_weight", torch.zeros(config.draft_vocab_size, config.state_size))
        self.register_buffer("lm_head_bias", torch.zeros(config.draft_vocab_size))
        self.register_buffer("output_scale", torch.ones(1))

    @classmethod
    def untrained(cls, config: RecurrentConfig, target: TargetWeights, sample: Chains) -> Self:
        """A head that drafts by `lm_head_bias` alone, with its scales measured on the sample, and on its device."""
        with sample.hidden_states.device:
            module = cls(config)
        nn.init.zeros_(module.down_proj.weight)
        nn.init.zeros_(module.output_proj.weight)
        module.hidden_scaler.fit(sample.hidden_states)
        module.token_scaler.fit(sample.embeddings[0])
        deviations = target.final_norm(sample.final_states[0]).std(dim=0, correction=0)
        module.output_scale.copy_((deviations.median() + MIN_SCALE).bfloat16())
        return module

    @classmethod
    def from_tensors(cls, config: RecurrentConfig, tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        with torch.device("meta"):
            module = cls(config)
        module.load_state_dict({name: tensor.to(device, copy=True) for name, tensor in tensors.items()}, assign=True)
        return module.float()

    def forward(self, chains: Chains, dropout_prob: float = 0.0) -> Iterator[Tensor]:
        """Yields each level's normed states, given that the draft tokens before it were right."""
        inputs = dropout(self.hidden_scaler(chains.hidden_states), dropout_prob)
        normed = _norm(self.hidden_proj(inputs))
        for embeddings in chains.embeddings:
            states = self.state_proj(normed[: len(embeddings)]) + self.token_proj(self.token_scaler(embeddings))
            gates, ups = self.gate_up_proj(_norm(states)).chunk(2, dim=1)
            normed = _norm(states + self.down_proj(dropout(silu(gates) * ups, dropout_prob)))
            yield normed

    def stored_logits(self, chains: Chains) -> list[Tensor]:
        """Each level's logits, by the stored output matrix."""
        return [linear(states, self.lm_head_weight, self.lm_head_bias) for states in self(chains)]

    def draft(self, chains: Chains) -> list[Tensor]:
        """Each level's likeliest tokens."""
        return [self.target_ids[logits.argmax(1)] for logits in self.stored_logits(chains)]

    def save(self, folder: Path, target_name: str) -> None:
        config = asdict(self.config) | {"base_model_name_or_path": target_name}
        storage.write_heads(folder / "model.safetensors", self, config)


class RecurrentTrainee(nn.Module):
    """A head with the rows of the target's output matrix that it is trained on."""

    lm_head_rows: Tensor

    def __init__(self, head: RecurrentModule, target: TargetWeights) -> None:
        """Call `set_vocabulary` before anything else."""
        super().__init__()
        self.head = head
        self._target = target
        dtype = torch.bfloat16 if has_bf16(head.target_ids.device) else torch.float32
        self.register_buffer("lm_head_rows", head.target_ids.new_zeros(0, dtype=dtype), persistent=False)

    def set_vocabulary(self, target_ids: Tensor, lm_head_rows: Tensor, counts: Tensor) -> None:
        """`counts` says how often the target chose each of these tokens. The head learns the rest.

        There may be rows for only the first tokens. The others then cost no training, and are never drafted.
        """
        self.head.target_ids.copy_(target_ids)
        self.head.lm_head_bias.copy_((counts + UNSEEN_TOKEN_COUNT).log())
        self.head.lm_head_bias[len(lm_head_rows) :].fill_(IMPOSSIBLE_LOGIT)
        # Centring changes no probability, and keeps the logits small enough for BF16.
        self.lm_head_rows = (lm_head_rows - lm_head_rows.mean(0)).to(self.lm_head_rows)

    def forward(self, chains: Chains, dropout_prob: float = 0.0) -> list[Tensor]:
        """Each level's logits, over the draft vocabulary."""
        head = self.head
        outputs = (head.output_proj(states) * head.output_scale for states in head(chains, dropout_prob))
        return [self._logits(output) + head.lm_head_bias[: len(self.lm_head_rows)] for output in outputs]

    def loss(self, chains: Chains, dropout_prob: float = 0.0) -> Tensor:
        """The cross-entropy with the target's distribution over the draft vocabulary, summed over rows and levels."""
        total = self.head.output_scale.new_zeros(())
        for logits, final_states in zip(self(chains, dropout_prob), chains.final_states, strict=True):
            teacher_logits = self._logits(self._target.final_norm(final_states) / TEACHER_TEMPERATURE)
            total = total + cross_entropy(logits, teacher_logits.softmax(1, dtype=torch.float32), reduction="sum")
        return total

    def export(self, parameters: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The tensors to store, in BF16. Any `parameters` take the place of the head's own."""
        tensors = self.head.state_dict() | dict(parameters or {})
        output_matrix = tensors["output_proj.weight"] * tensors["output_scale"]
        num_unused_rows = self.head.config.draft_vocab_size - len(self.lm_head_rows)
        tensors["lm_head_weight"] = pad(self._logits(output_matrix.T).T, (0, 0, 0, num_unused_rows))
        return {
            name: tensor.to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
            for name, tensor in tensors.items()
        }

    def _logits(self, final_states: Tensor) -> Tensor:
        return linear(final_states.to(self.lm_head_rows.dtype), self.lm_head_rows)


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], eps=NORM_EPS)
