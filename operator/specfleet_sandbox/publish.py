"""Builds the images for a registry, and pushes them there with the chart."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from specfleet_sandbox import host, images, programs, source
from specfleet_sandbox.display import Display
from specfleet_sandbox.shell import SandboxError, run

_REGISTRY = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)*")


def build(registry: str, targets: Sequence[str], program: str | None, display: Display) -> None:
    _check_arguments(registry, targets)
    with _open_engine(program, display) as engine:
        for target in targets:
            with display.step(f"Building {images.name(registry, target)}"):
                engine.build(registry, target)


def push(registry: str, targets: Sequence[str], program: str | None, display: Display) -> None:
    _check_arguments(registry, targets)
    with _open_engine(program, display) as engine:
        for target in targets:
            with display.step(f"Pushing {images.name(registry, target)}"):
                engine.push(images.name(registry, target))
        with display.step(f"Pushing oci://{registry}/charts/specfleet"), tempfile.TemporaryDirectory() as folder:
            run(["helm", "package", chart_for(registry, Path(folder)), f"--destination={folder}"], env=engine.env)
            plain_http = f"--plain-http={images.on_loopback(registry)}"
            run(["helm", "push", plain_http, *Path(folder).glob("*.tgz"), f"oci://{registry}/charts"], env=engine.env)


def chart_for(registry: str, folder: Path) -> Path:
    """Copies the chart into the folder, with this registry as the default for its images."""
    chart = Path(shutil.copytree(source.CHART, folder / source.CHART.name))
    values = chart / "values.yaml"
    values.write_text(re.sub(r"(?m)^registry:.*", f'registry: "{registry}"', values.read_text()))
    return chart


def _check_arguments(registry: str, targets: Sequence[str]) -> None:
    if not _REGISTRY.fullmatch(registry):
        raise SandboxError(f"{registry!r} is no registry. Give a host and a lower-case path, such as ghcr.io/team.")
    for target in targets:
        if target not in images.TARGETS:
            raise SandboxError(f"There is no image {target!r}. Choose from {', '.join(images.TARGETS)}.")


@contextmanager
def _open_engine(program: str | None, display: Display) -> Iterator[images.ContainerEngine]:
    if program:
        yield images.ContainerEngine(program)
        return
    with host.exclusive():
        with display.step("Fetching the builder"):
            programs.fetch()
        yield images.Buildah()
