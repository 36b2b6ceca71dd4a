"""Heads in a form in which they learn quickly, and the export of each to its public form.

A model's channels differ in scale a hundredfold, which one learning rate cannot serve. So a student divides each
channel by its scale, and the scales are folded into its matrices on export. Its output matrix is the target's, cut to
the draft vocabulary and frozen, since one that was learnt would know only the tokens that are frequent in the data.

The names of a student's parameters are keys in `checkpoint.pt`, from which an interrupted run resumes.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from specfleet_api.settings import DEFAULT_K
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.training.corpus import StoredCompletion
from specfleet_runtime.spec_decode.training.eagle3 import Eagle3Module, Eagle3ModuleConfig
from specfleet_runtime.spec_decode.training.medusa import MedusaModule
from specfleet_runtime.spec_decode.training.recurrent import IMPOSSIBLE_LOGIT, Chains, RecurrentModule, RecurrentTrainee
from specfleet_runtime.spec_decode.training.target import TargetWeights

NUM_SCALE_SAMPLES = 32  # completions from which the channels' scales are measured
MIN_RELATIVE_SCALE_DIVISOR = 100  # No channel's scale counts as smaller than the mean divided by this.
INITIAL_SELF_ATTENTION_SCORE = 6.0  # of a position for itself


class Student(nn.Module, ABC):
    """In every list by depth, row i at depth d is the draft for token i + d + 1 of a completion."""

    draft_ids: Tensor  # for each of the target's ids; those outside the draft vocabulary share the id after its last

    def __init__(
        self, target: TargetWeights, vocabulary: Tensor, depth: int, completions: list[StoredCompletion]
    ) -> None:
        super().__init__()
        self._target = target
        self._depth = depth
        self._scale_samples = completions[:: cdiv(len(completions), NUM_SCALE_SAMPLES)]
        draft_ids = torch.full((target.config["vocab_size"],), len(vocabulary))
        draft_ids[vocabulary] = torch.arange(len(vocabulary))
        self.register_buffer("draft_ids", draft_ids, persistent=False)

    @abstractmethod
    def forward(self, completion: StoredCompletion) -> list[Tensor]:
        """Logits by depth, over the draft vocabulary and perhaps one more class for all other tokens."""

    @abstractmethod
    def export(self) -> MedusaModule | Eagle3Module | RecurrentModule: ...

    @abstractmethod
    def draft(self, exported: nn.Module, completion: StoredCompletion) -> list[Tensor]:
        """The likeliest tokens by depth, according to the exported heads."""

    def loss(self, completion: StoredCompletion) -> Tensor:
        """The cross-entropy with the target's distribution, summed over positions and averaged over depths."""
        device = self.draft_ids.device
        top_draft_ids = self.draft_ids[completion.read("top_tokens").to(device)]
        top_probs = completion.read("top_probs").to(device)
        total = top_probs.new_zeros(())
        for offset, logits in enumerate(self(completion), start=1):
            labels = top_draft_ids[offset:]
            last_class = logits.shape[1] - 1
            logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, labels.clamp_max(last_class))
            has_class = labels <= last_class
            total = total - (logprobs * top_probs[offset:] * has_class).sum()
        return total / self._depth

    def _normed_final_states(self, completion: StoredCompletion) -> Tensor:
        return self._target.final_norm(completion.read("final_hidden_states"))


class MedusaStudent(Student):
    """Each head's output matrix is the frozen one, after a learnt square matrix that mixes the channels.

    Medusa's format has a row for every token, and those outside the draft vocabulary are exported as zeros. Each
    then has a logit of 0, so the loss sees them as one more class whose logit is the logarithm of their number.
    """

    scales: Tensor

    def __init__(
        self, target: TargetWeights, vocabulary: Tensor, depth: int, completions: list[StoredCompletion]
    ) -> None:
        super().__init__(target, vocabulary, depth, completions)
        hidden_size = target.config["hidden_size"]
        num_other_tokens = len(self.draft_ids) - len(vocabulary)
        self._other_tokens_logit = math.log(num_other_tokens) if num_other_tokens else IMPOSSIBLE_LOGIT
        scales = _channel_scales(map(self._normed_final_states, self._scale_samples))
        self.register_buffer("scales", scales, persistent=False)
        self.head = nn.Parameter(target.lm_head_rows(vocabulary), requires_grad=False)
        self.blocks = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(depth))
        self.mixes = nn.ParameterList(torch.zeros(hidden_size, hidden_size) for _ in range(depth))

    def forward(self, completion: StoredCompletion) -> list[Tensor]:
        states = self._normed_final_states(completion).to(self.scales.device)
        logits_by_depth = []
        for offset, block, mix in zip(range(1, len(states)), self.blocks, self.mixes, strict=False):
            x = states[:-offset]
            x = x + nn.functional.silu(block(x / self.scales) * self.scales)
            logits = nn.functional.linear(nn.functional.linear(x / self.scales, mix), self.head)
            logits_by_depth.append(nn.functional.pad(logits, (0, 1), value=self._other_tokens_logit))
        return logits_by_depth

    def export(self) -> MedusaModule:
        scales = self.scales
        tensors = {}
        for index, (block, mix) in enumerate(zip(self.blocks, self.mixes, strict=True)):
            tensors[f"{index}.0.linear.weight"] = scales[:, None] * block.get_parameter("weight") / scales
            tensors[f"{index}.0.linear.bias"] = scales * block.get_parameter("bias")
            draft_rows = self.head.float() @ mix / scales
            with_zero_row = nn.functional.pad(draft_rows, (0, 0, 0, 1))
            tensors[f"{index}.1.weight"] = with_zero_row[self.draft_ids]

        with torch.device("meta"):
            medusa = MedusaModule(hidden_size=len(scales), vocab_size=len(self.draft_ids), num_heads=self._depth)
        medusa.load_state_dict(tensors, assign=True)
        return medusa

    def draft(self, exported: nn.Module, completion: StoredCompletion) -> list[Tensor]:
        tokens_by_head = exported(self._normed_final_states(completion).to(self.scales.device)).argmax(2)
        return [tokens[:-offset] for offset, tokens in enumerate(tokens_by_head, start=1)]


class Eagle3Student(Student):
    """At every depth but the first it learns from its own output states, as it will when it drafts."""

    scales: Tensor

    def __init__(
        self, target: TargetWeights, vocabulary: Tensor, depth: int, completions: list[StoredCompletion]
    ) -> None:
        super().__init__(target, vocabulary, depth, completions)
        scales = _channel_scales(completion.read("aux_hidden_states") for completion in self._scale_samples)
        self.register_buffer("scales", scales, persistent=False)

        config = Eagle3ModuleConfig.for_target(target.config, len(vocabulary))
        self.eagle = Eagle3Module(config, vocabulary)
        self.eagle.lm_head.requires_grad_(False).weight.copy_(target.lm_head_rows(vocabulary))
        final_scales = _channel_scales(map(self._normed_final_states, self._scale_samples))
        self.eagle.norm.weight.data.fill_(final_scales.median() / 2)

        # The newest token can reach the state only through attention, so each query starts out equal to its own key.
        attention = self.eagle.midlayer.self_attn
        variance = INITIAL_SELF_ATTENTION_SCORE / config.head_dim**0.5 / (2 * config.hidden_size)
        key_weight = attention.k_proj.weight.data.normal_(0, variance**0.5)
        queries_per_key = config.num_attention_heads // config.num_key_value_heads
        by_head = key_weight.unflatten(0, (-1, config.head_dim))
        attention.q_proj.weight.data = by_head.repeat_interleave(queries_per_key, dim=0).flatten(0, 1)

    def forward(self, completion: StoredCompletion) -> list[Tensor]:
        return self._unroll(self.eagle, completion, self._depth, self.scales)

    def export(self) -> Eagle3Module:
        eagle = copy.deepcopy(self.eagle)
        eagle.fc.weight.data /= self.scales
        return eagle

    def draft(self, exported: nn.Module, completion: StoredCompletion) -> list[Tensor]:
        """One layer serves every depth, so it can go deeper than it was trained."""
        logits_by_depth = self._unroll(exported, completion, max(self._depth, DEFAULT_K), scales=1.0)
        draft_ids_by_depth = [logits.argmax(1) for logits in logits_by_depth]
        return [draft_ids + exported.get_buffer("d2t")[draft_ids] for draft_ids in draft_ids_by_depth]

    def _unroll(
        self, eagle: nn.Module, completion: StoredCompletion, depth: int, scales: Tensor | float
    ) -> list[Tensor]:
        """Drafts a chain after each of the completion's tokens but the last."""
        device = self.scales.device
        tokens = completion.read_with_prompt("tokens")
        aux_hidden_states = completion.read_with_prompt("aux_hidden_states")[:-1].to(device).float() / scales
        embeddings = self._target.embeddings[tokens[1:-1]].to(device)
        num_prompt_tokens = len(tokens) - completion.num_tokens
        return eagle(aux_hidden_states, embeddings, depth, first=num_prompt_tokens - 1)


class RecurrentStudent(Student):
    """The head that a server also learns from its traffic."""

    def __init__(
        self, target: TargetWeights, vocabulary: Tensor, depth: int, completions: list[StoredCompletion]
    ) -> None:
        super().__init__(target, vocabulary, depth, completions)
        vocab_size = target.config["vocab_size"]
        config = RecurrentConfig.for_target(vocab_size, target.config["hidden_size"], len(vocabulary))
        samples = [self._chains(completion, depth=1) for completion in self._scale_samples]
        sample = Chains(
            hidden_states=torch.cat([chains.hidden_states for chains in samples]),
            embeddings=[torch.cat([chains.embeddings[0] for chains in samples])],
            final_states=[torch.cat([chains.final_states[0] for chains in samples])],
        )
        self.trainee = RecurrentTrainee(RecurrentModule.untrained(config, target, sample), target)

        counts = torch.zeros(vocab_size)
        for completion in completions:
            counts += torch.bincount(completion.read("tokens"), minlength=vocab_size)
        self.trainee.set_vocabulary(vocabulary, target.lm_head_rows(vocabulary), counts[vocabulary])

    def forward(self, completion: StoredCompletion) -> list[Tensor]:
        return self.trainee(self._chains(completion, self._depth))

    def loss(self, completion: StoredCompletion) -> Tensor:
        return self.trainee.loss(self._chains(completion, self._depth)) / self._depth

    def export(self) -> RecurrentModule:
        return RecurrentModule.from_tensors(self.trainee.head.config, self.trainee.export(), self.draft_ids.device)

    def draft(self, exported: nn.Module, completion: StoredCompletion) -> list[Tensor]:
        """One cell serves every depth, so it can go deeper than it was trained."""
        assert isinstance(exported, RecurrentModule)
        return exported.draft(self._chains(completion, max(self._depth, DEFAULT_K)))

    def _chains(self, completion: StoredCompletion, depth: int) -> Chains:
        """A chain after each of the completion's tokens but the last."""
        device = self.draft_ids.device
        final_states = completion.read("final_hidden_states").to(device)
        embeddings = self._target.embeddings[completion.read("tokens")].to(device)

        levels = range(min(depth, len(embeddings) - 1))
        return Chains(
            hidden_states=final_states[:-1],
            embeddings=[embeddings[level:-1] for level in levels],
            final_states=[final_states[level + 1 :] for level in levels],
        )


STUDENTS: dict[str, Callable[[TargetWeights, Tensor, int, list[StoredCompletion]], Student]] = {
    "recurrent": RecurrentStudent,
    "medusa": MedusaStudent,
    "eagle3": Eagle3Student,
}


def choose_draft_vocabulary(completions: list[StoredCompletion], vocab_size: int, max_size: int) -> Tensor:
    """The ids of the tokens to which the target gave the most probability, in ascending order."""
    total_probs = torch.zeros(vocab_size, dtype=torch.float64)
    for completion in completions:
        top_tokens = completion.read("top_tokens").flatten()
        total_probs.index_add_(0, top_tokens, completion.read("top_probs").flatten().double())
    size = min(max_size, int(total_probs.count_nonzero()))
    return total_probs.argsort(descending=True, stable=True)[:size].sort().values


def _channel_scales(samples: Iterable[Tensor]) -> Tensor:
    """Each channel's root mean square, kept away from 0."""
    scales = torch.cat(list(samples)).float().square().mean(0).sqrt()
    return scales.clamp_min(scales.mean() / MIN_RELATIVE_SCALE_DIVISOR)
