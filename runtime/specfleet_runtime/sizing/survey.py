"""Says which of a folder of models can be served, from their configs, by the checks that loading makes first."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from specfleet_api.pod import StartError
from specfleet_runtime.loading.checkpoint import CONFIG_FILE
from specfleet_runtime.loading.quantization.registry import CONFIG_FILES
from specfleet_runtime.sizing.planned_model import PlannedModel

# These lie beside a model's config, and their names end as its does.
COMPANION_FILES = (
    *CONFIG_FILES,
    "adapter_config.json",
    "generation_config.json",
    "processor_config.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class ModelVerdict:
    """A model has either a refusal, or the fields that follow that one."""

    name: str
    served: bool
    refusal: str | None = None
    weights: str | None = None  # the format, as /stats gives it
    parameters: int | None = None
    active_parameters: int | None = None
    weight_bytes: int | None = None


def survey_folder(folder: Path) -> list[ModelVerdict]:
    return [_judge(name, path) for name, path in _find_models(folder)]


def _find_models(folder: Path) -> Iterator[tuple[str, Path]]:
    """A model is a folder with a config.json, or a file `NAME_config.json` whose companions start with `NAME_` too."""
    for path in sorted(folder.iterdir()):
        if (path / CONFIG_FILE).is_file():
            yield path.name, path
        elif path.name == CONFIG_FILE:
            yield folder.resolve().name, folder
        elif path.name.endswith(CONFIG_FILE) and not path.name.endswith(COMPANION_FILES) and path.is_file():
            yield path.name.removesuffix(CONFIG_FILE).rstrip("_-."), path


def _judge(name: str, path: Path) -> ModelVerdict:
    try:
        model = PlannedModel(str(path))
    except StartError as error:
        refusal = str(error).replace(repr(str(path)), repr(name))
        return ModelVerdict(name, served=False, refusal=refusal)

    num_total, num_active = model.architecture.count_parameters()
    return ModelVerdict(
        name,
        served=True,
        weights=model.formats.name,
        parameters=num_total,
        active_parameters=num_active,
        weight_bytes=model.partition().weight_bytes,
    )
