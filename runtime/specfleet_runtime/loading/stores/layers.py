"""Finds a checkpoint among the paths and the archives that an OCI manifest lists."""

import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from specfleet_runtime.loading.stores.interface import ALL_WEIGHT_PATTERNS, StoreRefusal, is_loadable, matches

CONFIG_FILES = ("config.json", "adapter_config.json")
WHITEOUT_PREFIX = ".wh."  # In an image's layer, this marks a file that the layer deletes.
OPAQUE_WHITEOUT = ".wh..wh..opq"  # This marks a folder whose earlier contents the layer deletes.


def checkpoint_folder(paths: Iterable[PurePosixPath]) -> PurePosixPath:
    """The outermost folder with a config, and preferably with weights, since a base image has configs of its own."""
    paths = list(paths)
    with_config = {path.parent for path in paths if path.name in CONFIG_FILES}
    with_weights = {path.parent for path in paths if matches(path.name, ALL_WEIGHT_PATTERNS)}
    candidates = with_config & with_weights or with_config
    if not candidates:
        raise StoreRefusal("holds no config.json")

    depth = min(len(folder.parts) for folder in candidates)
    first, *others = sorted(folder for folder in candidates if len(folder.parts) == depth)
    if others:
        raise StoreRefusal(f"holds several models, such as in {str(first)!r} and {str(others[0])!r}")
    return first


def path_within(tree: Path, name: str) -> Path:
    path = PurePosixPath(name.lstrip("/"))
    if ".." in path.parts:
        raise StoreRefusal(f"holds a path that leads out of its folder: {name!r:.100}")
    return tree / path


def apply_archive(archive: Path, tree: Path) -> None:
    """Adds an archive's loadable files to the tree, as a container runtime applies a layer. No link is ever made."""
    try:
        with tarfile.open(archive) as tar:
            members = tar.getmembers()
            for member in members:
                _apply_whiteout(path_within(tree, member.name))
            for member in members:
                _extract(tar, member, path_within(tree, member.name))
    except (tarfile.TarError, EOFError) as error:
        raise StoreRefusal("has a layer that is not a whole tar file") from error


def _apply_whiteout(path: Path) -> None:
    if not path.name.startswith(WHITEOUT_PREFIX):
        return
    name = path.name.removeprefix(WHITEOUT_PREFIX)
    if name == "..":
        raise StoreRefusal("holds a whiteout that leads out of its folder")
    deleted = path.parent if path.name == OPAQUE_WHITEOUT else path.parent / name
    if deleted.is_dir():
        shutil.rmtree(deleted)
    else:
        deleted.unlink(missing_ok=True)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if path.name.startswith(".") or not is_loadable(path.name):
        return
    try:
        source = tar.extractfile(member)  # It follows a link to another file of the same archive.
    except KeyError:
        return
    if source is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a hard link to a blob.
    with source, path.open("wb") as destination:
        shutil.copyfileobj(source, destination)
