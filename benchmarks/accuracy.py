"""How far FP8 or INT8 moves a model's predictions from those of transformers in FP32, over one long text."""

import argparse
import hashlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from specfleet_api.settings import Activations, CacheType
from specfleet_kernels.interface import PAGE_SIZE, Kernels
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.quantization.int8 import INT8
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.models import registry
from specfleet_runtime.models.interface import Model
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.startup.backend import choose_kernels
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence

# The targets.
MAX_KL = 0.0025
MAX_PERPLEXITY_CHANGE_PERCENT = 0.8
MAX_PERPLEXITY_CHANGE_PERCENT_WITH_FP8_ACTIVATIONS = 1.0
MAX_INT8_KL = 0.003
MIN_CAPACITY_RATIO = 1.85
MIN_NUM_TOKENS = 5000

CHUNK = 96  # the tokens in one forward pass
SECTION_TOKENS = 2000  # The KL divergence is also reported for each section of the text.
Q8_BLOCK_SIZE = 32


class Precision(NamedTuple):
    weights: WeightFormat
    kv_cache: CacheType
    activations: Activations


CASES = {
    "16-bit": Precision(BF16, "bf16", "bf16"),
    "FP8 cache": Precision(BF16, "fp8", "bf16"),
    "FP8 weights and cache": Precision(FP8, "fp8", "bf16"),
    "FP8 weights, cache and activations": Precision(FP8, "fp8", "fp8"),
}


@dataclass(frozen=True)
class PredictionErrors:
    """Each tensor has an entry for each position of the text."""

    kl: Tensor
    extra_loss: Tensor  # on the true next token, in nats, over the reference's
    same_top_token: Tensor

    @property
    def perplexity_change_percent(self) -> float:
        return 100 * math.expm1(self.extra_loss.mean())

    def __str__(self) -> str:
        sections = ", ".join(f"{section.mean():.5f}" for section in self.kl.split(SECTION_TOKENS))
        standard_error_percent = 100 * self.extra_loss.std() / len(self.extra_loss) ** 0.5
        return (
            f"KL {self.kl.mean():.5f} (each {SECTION_TOKENS} positions: {sections}); "
            f"same top token {self.same_top_token.mean():.3f}; "
            f"perplexity {self.perplexity_change_percent:+.2f}% ± {standard_error_percent:.2f}"
        )


def load_in_transformers(checkpoint: Checkpoint) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(checkpoint.name, revision=checkpoint.commit, dtype=torch.float32)


def reference_logprobs(checkpoint: Checkpoint, tokens: list[int], cache_folder: Path | None) -> Tensor:
    """Returns [num_tokens, vocab_size]."""
    digest = hashlib.sha256(repr((checkpoint.name, checkpoint.commit, tokens)).encode()).hexdigest()[:16]
    cache_file = cache_folder / f"{digest}.pt" if cache_folder else None
    if cache_file and cache_file.exists():
        return torch.load(cache_file, mmap=True)

    model = load_in_transformers(checkpoint)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    if cache_file:
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(logprobs, cache_file)
    return logprobs


def predict_with_q8_weights(checkpoint: Checkpoint, tokens: list[int]) -> Iterator[Tensor]:
    """Logits in FP32, from matrices rounded as llama.cpp's Q8_0 stores them. The activations are not rounded."""
    model = load_in_transformers(checkpoint)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                blocks = weight.view(-1, Q8_BLOCK_SIZE)
                scales = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
                blocks.div_(scales).round_().mul_(scales.half())
        return iter(model(torch.tensor([tokens]), use_cache=False).logits[0].split(CHUNK))


def predict(model: Model, tokens: list[int], kv_cache_dtype: CacheType) -> Iterator[Tensor]:
    """Our logits, a chunk at a time. They have the bits that decoding would give."""
    num_pages = len(tokens) // PAGE_SIZE + 1
    sequence = Sequence(tokens, SamplingParams(), page_table=tuple(range(num_pages)))
    token_buffer = DeviceTokenBuffer(model.load_config.kernels.device)
    limits = BatchLimits(max_num_tokens=CHUNK, max_num_seqs=1, max_num_logits=CHUNK, max_mixed_prefill_tokens=CHUNK)
    graph_runner = GraphRunner(model, token_buffer, limits, num_pages, kv_cache_dtype, model.vocab_size)

    for start in range(0, len(tokens), CHUNK):
        num_tokens = min(CHUNK, len(tokens) - start)
        batch = InputBatch()
        batch.add_tokens(sequence, start, start + num_tokens, num_tokens)
        graph_runner.launch(batch)
        yield graph_runner.logits[:num_tokens].cpu()


def compare(logit_chunks: Iterator[Tensor], tokens: list[int], reference: Tensor) -> PredictionErrors:
    """The logits and `reference` have a row for each token but the last."""
    next_tokens = torch.tensor(tokens[1:])[:, None]
    kl = []
    extra_loss = []
    same_top_token = []
    for logits, theirs, targets in zip(logit_chunks, reference.split(CHUNK), next_tokens.split(CHUNK), strict=True):
        ours = logits[:, : theirs.shape[1]].log_softmax(-1)
        gaps = theirs - ours
        kl.append((theirs.exp() * gaps).sum(1))
        extra_loss.append(gaps.gather(1, targets)[:, 0])
        same_top_token.append(ours.argmax(1) == theirs.argmax(1))
    return PredictionErrors(torch.cat(kl).double(), torch.cat(extra_loss).double(), torch.cat(same_top_token).double())


def measure_and_judge(checkpoint: Checkpoint, kernels: Kernels, tokens: list[int], reference: Tensor) -> bool:
    errors = {}
    for case, precision in CASES.items():
        config = LoadConfig(
            kernels,
            precision.weights,
            max_num_tokens=kernels.padded_size(CHUNK),
            max_model_len=len(tokens),
            activations=precision.activations,
        )
        model = registry.load(checkpoint, config)
        errors[case] = compare(predict(model, tokens[:-1], precision.kv_cache), tokens, reference)
        print(f"{case}: {errors[case]}", flush=True)

    kl = float(errors["FP8 cache"].kl.mean())
    perplexity_change = errors["FP8 weights and cache"].perplexity_change_percent
    capacity_ratio = page_bytes(model.kv_cache_specs("bf16")) / page_bytes(model.kv_cache_specs("fp8"))
    change_with_activations = errors["FP8 weights, cache and activations"].perplexity_change_percent
    is_accurate = (
        kl <= MAX_KL
        and abs(perplexity_change) <= MAX_PERPLEXITY_CHANGE_PERCENT
        and abs(change_with_activations) <= MAX_PERPLEXITY_CHANGE_PERCENT_WITH_FP8_ACTIVATIONS
    )
    verdict = _verdict(is_accurate and capacity_ratio >= MIN_CAPACITY_RATIO, len(reference))

    print(
        f"{len(reference)} tokens, {verdict}: the FP8 cache has KL {kl:.5f} (at most {MAX_KL}) and "
        f"{capacity_ratio:.2f} times the tokens (at least {MIN_CAPACITY_RATIO}); with FP8 weights, perplexity is "
        f"{perplexity_change:+.2f}% (within {MAX_PERPLEXITY_CHANGE_PERCENT}), and with FP8 activations too "
        f"{change_with_activations:+.2f}% (within {MAX_PERPLEXITY_CHANGE_PERCENT_WITH_FP8_ACTIVATIONS})."
    )
    return verdict == "met"


def measure_and_judge_int8(checkpoint: Checkpoint, kernels: Kernels, tokens: list[int], reference: Tensor) -> bool:
    model = registry.load(checkpoint, LoadConfig(kernels, INT8, max_num_tokens=CHUNK, max_model_len=len(tokens)))
    errors = {}
    for kv_cache in get_args(CacheType):
        errors[kv_cache] = compare(predict(model, tokens[:-1], kv_cache), tokens, reference)
        print(f"INT8 weights, {kv_cache.upper()} cache: {errors[kv_cache]}", flush=True)

    kl = float(errors["int8"].kl.mean())
    verdict = _verdict(kl <= MAX_INT8_KL, len(reference))
    print(f"{len(reference)} tokens, {verdict}: INT8 weights and cache have KL {kl:.5f} (at most {MAX_INT8_KL}).")
    return verdict == "met"


def _verdict(meets_targets: bool, num_tokens: int) -> str:
    if not meets_targets:
        return "missed"
    return f"not judged under {MIN_NUM_TOKENS}" if num_tokens < MIN_NUM_TOKENS else "met"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"))
    parser.add_argument("--tokens", type=int, default=8192, help="the most to read")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="ours; the reference runs on the CPU")
    parser.add_argument("--weights", default="fp8", choices=["fp8", "int8"], help="the format to judge")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the reference, for the next run")
    parser.add_argument("--q8", action="store_true", help="measure weights in llama.cpp's Q8_0 instead of ours")
    args = parser.parse_args()
    if args.weights == "int8" and args.device != "cpu":
        parser.error("int8 runs only on CPU")

    checkpoint = Checkpoint(args.model)
    kernels = choose_kernels(args.device)
    max_num_tokens = min(args.tokens, checkpoint.config["max_position_embeddings"])
    tokens = checkpoint.tokenizer.encode(args.text.read_text()).ids[:max_num_tokens]
    reference = reference_logprobs(checkpoint, tokens[:-1], args.keep)
    if args.q8:
        print(f"Q8_0 weights: {compare(predict_with_q8_weights(checkpoint, tokens[:-1]), tokens, reference)}")
        return 0
    judge = measure_and_judge_int8 if args.weights == "int8" else measure_and_judge
    return 0 if judge(checkpoint, kernels, tokens, reference) else 1


if __name__ == "__main__":
    sys.exit(main())
