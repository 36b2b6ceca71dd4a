"""One run: generate completions, fit the heads, and measure them. Each stage resumes from what it finds on disk."""

import gc
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from specfleet_kernels.interface import Kernels
from specfleet_runtime.spec_decode.training import storage
from specfleet_runtime.spec_decode.training.corpus import Corpus
from specfleet_runtime.spec_decode.training.evaluation import AcceptanceReport, measure_acceptance
from specfleet_runtime.spec_decode.training.precision import mixed_precision
from specfleet_runtime.spec_decode.training.progress import LogFunction, ProgressLog
from specfleet_runtime.spec_decode.training.settings import FitSettings, TrainingError
from specfleet_runtime.spec_decode.training.students import STUDENTS, choose_draft_vocabulary
from specfleet_runtime.spec_decode.training.target import TargetWeights
from specfleet_runtime.spec_decode.training.teacher import Teacher
from specfleet_runtime.spec_decode.training.trainer import Trainer


@dataclass(frozen=True)
class PromptSource:
    """The prompts, which must all differ."""

    fingerprint: str
    tokens: Iterable[Sequence[int]]  # read once, and not at all by a run that resumes
    stop_tokens: frozenset[int]


def distill(
    target: TargetWeights,
    source: PromptSource,
    corpus: Corpus,
    settings: FitSettings,
    output: Path,
    kernels: Kernels,
    log: LogFunction,
) -> AcceptanceReport:
    data_folder = corpus.folder.resolve()
    heads_folder = output.resolve()
    if data_folder.is_relative_to(heads_folder) or heads_folder.is_relative_to(data_folder):
        raise TrainingError("The heads and the data need a folder each, and neither may lie inside the other.")

    data_manifest = {"model": target.fingerprint(), "prompts": source.fingerprint} | asdict(corpus.settings)
    report_path = output / "report.json"  # It is written last, and so marks a finished run.
    checkpoint_path = output / "checkpoint.pt"
    with storage.lock_folder(output / "training.json", data_manifest | asdict(settings)):
        if not report_path.exists():
            with storage.lock_folder(corpus.folder / "data.json", data_manifest):
                _generate(target, source, corpus, kernels, log)
            gc.collect()  # The engine holds the whole model, and has reference cycles.
            report = _train(target, corpus, settings, checkpoint_path, kernels.device, log)
            storage.write_json(report_path, {"held_out": asdict(report)})
        checkpoint_path.unlink(missing_ok=True)
        return AcceptanceReport(**json.loads(report_path.read_bytes())["held_out"])


def _generate(target: TargetWeights, source: PromptSource, corpus: Corpus, kernels: Kernels, log: LogFunction) -> None:
    if corpus.has_prompts and not corpus.missing_indices():
        return
    teacher = Teacher(target.checkpoint, kernels, corpus.settings, source.stop_tokens)
    if not corpus.has_prompts:
        num_too_long = corpus.write_prompts(source.tokens, teacher.max_context)
        if num_too_long:
            log(f"Prompts left out as too long: {num_too_long:,}")

    missing = corpus.missing_indices()
    progress = ProgressLog(log, "Prompts completed", num_done=len(corpus) - len(missing), total=len(corpus))
    num_bytes = 0
    for completed in teacher.generate(corpus.read_prompts(missing)):
        num_bytes += corpus.add(completed)
        progress.advance(f"{num_bytes / 2**30:.2f} GiB written")


def _train(
    target: TargetWeights,
    corpus: Corpus,
    settings: FitSettings,
    checkpoint_path: Path,
    device: torch.device,
    log: LogFunction,
) -> AcceptanceReport:
    completions = corpus.training_split()
    held_out = corpus.held_out_split()
    vocabulary = choose_draft_vocabulary(completions, target.config["vocab_size"], settings.draft_vocabulary)
    num_tokens = sum(completion.num_tokens for completion in completions)
    log(
        f"Learning from {num_tokens:,} tokens in {len(completions):,} completions, "
        f"with a draft vocabulary of {len(vocabulary):,}"
    )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(corpus.settings.seed)
        student = STUDENTS[settings.kind](target, vocabulary, settings.depth, completions).to(device)
    Trainer(student, settings, corpus.settings, checkpoint_path).fit(completions, log)

    with torch.no_grad():
        heads = student.export().bfloat16().float()  # Round first, so that what is measured is what is stored.
        heads.save(checkpoint_path.parent, target.checkpoint.name)
        with mixed_precision(device):
            drafts = ((completion.read("tokens"), student.draft(heads, completion)) for completion in held_out)
            return measure_acceptance(drafts, vocabulary)
