"""`specfleet train`, which trains draft heads."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from specfleet_api.pod import StartError
from specfleet_api.settings import MAX_K
from specfleet_cli import extras
from specfleet_cli.options import engine

if TYPE_CHECKING:
    from specfleet_checks.workload import Prompt
    from specfleet_runtime.loading.checkpoint import Checkpoint
    from specfleet_runtime.server.inputs.chat_template import ChatTemplate
    from specfleet_runtime.spec_decode.training.evaluation import AcceptanceReport
    from specfleet_runtime.spec_decode.training.pipeline import PromptSource

app = typer.Typer()


def _check_positive(value: float) -> float:
    if not 0 < value < float("inf"):
        raise typer.BadParameter(f"{value} is not a number above 0.")
    return value


@app.command()
def train(
    kind: Annotated[Literal["recurrent", "medusa", "eagle3"], typer.Argument(help="The kind of draft heads to train.")],
    model: Annotated[str, typer.Argument(help="The target model: a hub name, a folder, or an s3:// or oci:// URL.")],
    prompts: Annotated[
        Path,
        typer.Option(exists=True, dir_okay=False, help="A file of prompts: JSON Lines, ShareGPT or an OpenAI batch."),
    ],
    output: Annotated[
        Path,
        typer.Option(file_okay=False, help="The folder for the heads. The same command resumes an unfinished run."),
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            help="The folder for the target model's responses. Runs of any kind can share one if they agree on the "
            "flags from --weights to --seed. Default: OUTPUT-data.",
        ),
    ] = None,
    revision: engine.Revision = None,
    adapter: engine.Adapter = None,
    adapter_revision: engine.AdapterRevision = None,
    device: engine.Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    weights: engine.Weights = "checkpoint",
    activations: engine.Activations = None,
    answers: Annotated[
        int, typer.Option(min=1, max=1024, help="How many responses to generate for each prompt. The first is greedy.")
    ] = 4,
    temperature: Annotated[
        float, typer.Option(callback=_check_positive, help="The sampling temperature of the other responses.")
    ] = 0.9,
    max_prompt_tokens: Annotated[int, typer.Option(min=1, help="Longer prompts are counted and left out.")] = 1024,
    max_tokens: Annotated[int, typer.Option(min=2, help="The most tokens in each response.")] = 256,
    held_out: Annotated[
        float,
        typer.Option(
            max=0.5, callback=_check_positive, help="The share of prompts to keep for evaluation. At least one is kept."
        ),
    ] = 0.1,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**31 - 1, help="The seed for the split, the sampling, the initial weights and the shuffling."
        ),
    ] = 0,
    depth: Annotated[
        int,
        typer.Option(
            min=1,
            max=MAX_K,
            help="The number of Medusa heads, or the steps for which another kind is unrolled. "
            "Those can draft deeper than they were trained.",
        ),
    ] = 3,
    draft_vocabulary: Annotated[
        int, typer.Option(min=2, help="The size of the heads' vocabulary. A smaller one makes each draft cheaper.")
    ] = 16384,
    epochs: Annotated[int, typer.Option(min=1, help="How many passes to make over the responses.")] = 2,
    batch: Annotated[int, typer.Option(min=1, help="How many responses to train on in each step.")] = 8,
    learning_rate: Annotated[
        float, typer.Option(max=1, callback=_check_positive, help="The peak learning rate of the Muon optimiser.")
    ] = 0.02,
) -> None:
    """Distil recurrent, Medusa or EAGLE-3 draft heads from a model's own responses to a file of prompts."""
    engine.check_adapter(adapter, adapter_revision)
    extras.require("runtime", "torch", "transformers", "numba", "jinja2", "llguidance")
    from specfleet_checks import workload
    from specfleet_runtime.spec_decode.training.settings import DataSettings, FitSettings, TrainingError

    data_settings = DataSettings(
        weights=weights,
        activations=activations,
        answers=answers,
        temperature=temperature,
        max_prompt_tokens=max_prompt_tokens,
        max_tokens=max_tokens,
        held_out=held_out,
        seed=seed,
    )
    settings = FitSettings(
        kind=kind,
        depth=depth,
        draft_vocabulary=draft_vocabulary,
        epochs=epochs,
        batch=batch,
        learning_rate=learning_rate,
    )
    log = partial(typer.echo, err=True)
    try:
        # A bad file is refused before torch's slow import.
        loaded_prompts = workload.read(prompts, log, workload.PROMPT_OPTIONS)
        from specfleet_runtime.loading.adapter.checkpoint import open_checkpoint
        from specfleet_runtime.runner.startup.backend import choose_kernels
        from specfleet_runtime.spec_decode.training.corpus import Corpus
        from specfleet_runtime.spec_decode.training.pipeline import distill
        from specfleet_runtime.spec_decode.training.target import TargetWeights

        kernels = choose_kernels(device)  # It may refuse the GPU, so it comes before any download.
        checkpoint = open_checkpoint(model, revision, adapter, adapter_revision)
        corpus = Corpus(data or Path(f"{output.resolve()}-data"), data_settings)
        source = _prompt_source(loaded_prompts, checkpoint, log)
        result = distill(TargetWeights(checkpoint), source, corpus, settings, output, kernels, log)
    except (workload.BadPrompts, StartError, TrainingError, OSError) as error:
        log(error)
        raise typer.Exit(2) from None
    log(f"The heads are in {output}. Serve them with --drafter {kind}:{output}")
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else _format_report(result))


def _prompt_source(prompts: list["Prompt"], checkpoint: "Checkpoint", log: Callable[[str], object]) -> "PromptSource":
    """A repeated prompt counts once, or it might be both trained on and held out."""
    from specfleet_runtime.server.inputs.chat_template import ChatTemplate
    from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
    from specfleet_runtime.spec_decode.training.pipeline import PromptSource

    model_tokenizer = ModelTokenizer(checkpoint.name, checkpoint.folder)
    tokenizer = model_tokenizer.hf_tokenizer
    if tokenizer.chat_template:
        prompts = [_as_chat(prompt) for prompt in prompts]

    prompt_by_digest = {_digest(prompt): prompt for prompt in prompts}
    if len(prompt_by_digest) < len(prompts):
        log(f"Prompts left out as repeats: {len(prompts) - len(prompt_by_digest):,}")
    checksum = hashlib.sha256(b"".join(prompt_by_digest)).hexdigest()[:16]
    template = ChatTemplate(tokenizer)
    token_ids = (_tokenize(prompt, tokenizer, template) for prompt in prompt_by_digest.values())
    return PromptSource(checksum, token_ids, model_tokenizer.eos_token_ids)


def _as_chat(prompt: "Prompt") -> "Prompt":
    if isinstance(prompt.content, str) and not prompt.is_completion:
        return replace(prompt, content=[{"role": "user", "content": prompt.content}])
    return prompt


def _digest(prompt: "Prompt") -> bytes:
    identity = [prompt.content, prompt.options] if prompt.options else prompt.content
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()


def _tokenize(prompt: "Prompt", tokenizer: Any, template: "ChatTemplate") -> list[int]:
    """A chat gets the tokens that the server would give it, since the heads will draft for those."""
    from specfleet_protocol.errors import RequestError
    from specfleet_protocol.openai.requests import parse_chat_request
    from specfleet_runtime.spec_decode.training.settings import TrainingError

    if isinstance(prompt.content, str):
        return tokenizer.encode(prompt.content, verbose=False)
    if not tokenizer.chat_template:
        raise TrainingError(f'{prompt.location}: it has "messages", and the model has no chat template.')
    try:
        # The prompt lists the tools whatever the choice is, and no call has to be parsed here.
        request = parse_chat_request({**prompt.options, "messages": prompt.content, "tool_choice": "none"})
        assert request.conversation
        text = template.render(request.conversation)
    except RequestError as error:
        raise TrainingError(f"{prompt.location}: {error.message}") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _format_report(result: "AcceptanceReport") -> str:
    return "\n".join(
        [
            f"Held-out prompts: {result.prompts:,}, with {result.positions:,} tokens to draft",
            f"In the draft vocabulary: {result.in_vocabulary:.1%}",
            "Depth  Accepted",
            *(f"{depth:>5}  {share:>8.1%}" for depth, share in enumerate(result.by_depth, 1)),
            f"Tokens a step: {result.tokens_per_step:.2f}",
        ]
    )
