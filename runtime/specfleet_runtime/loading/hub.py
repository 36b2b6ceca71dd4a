"""Finds a checkpoint, in a folder, on the Hugging Face hub or in a store. Importing this does not import torch."""

import errno
import os
import re
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from specfleet_api.pod import Exit, StartError
from specfleet_runtime.loading.hub_cache import remove_abandoned_downloads
from specfleet_runtime.loading.stores.fetch import SCHEMES, fetch_from_store, file_sizes_in_store
from specfleet_runtime.loading.stores.interface import METADATA_PATTERNS

SHARD_PATTERN = "model*.safetensors"
WEIGHT_PATTERNS = [SHARD_PATTERN, "model.safetensors.index.json"]

URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# The hub gives any of these for a model that is private, as for one that does not exist.
NOT_FOUND_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


@dataclass(frozen=True)
class ModelSnapshot:
    folder: Path
    commit: str | None  # A local folder has none.


def fetch(
    name: str, revision: str | None, weights: bool, patterns: list[str] = WEIGHT_PATTERNS, noun: str = "Model"
) -> ModelSnapshot:
    """Downloads a model's small files and, with `weights`, those that match `patterns`. A folder is used as it is.

    `noun` is what errors call it.
    """
    allow_patterns = [*METADATA_PATTERNS, *patterns] if weights else METADATA_PATTERNS
    if name.startswith(SCHEMES):
        return ModelSnapshot(*fetch_from_store(name, revision, allow_patterns, noun))
    if URL_SCHEME.match(name):
        raise StartError(
            f"{noun} {name!r} is a URL of a kind that is not loaded. Give a Hugging Face hub name of the form "
            "owner/model, a folder, s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG."
        )

    local_path = os.path.expanduser(name)  # noqa: PTH111 (Path raises on a long or odd name)
    if os.path.isdir(local_path):  # noqa: PTH112
        return ModelSnapshot(Path(local_path), commit=None)
    if os.path.isfile(local_path):  # noqa: PTH113
        raise StartError(f"{noun} {name!r} is a file: give the folder that holds it.")

    shows_progress = weights and sys.stderr.isatty()
    remove_abandoned_downloads()
    try:
        with nullcontext() if shows_progress else disable_progress_bars():
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=allow_patterns))
    except HFValidationError:
        raise StartError(f"{noun} {name!r} is neither a folder nor a hub name of the form owner/model.") from None
    except Exception as error:  # The errors of the hub's HTTP client and of its Xet client share no base class.
        raise _explain_download_error(name, revision, error, noun) from error
    return ModelSnapshot(folder, commit=folder.name)


def weight_file_sizes(name: str, snapshot: ModelSnapshot) -> dict[str, int]:
    """The bytes in each of a model's weight files, with no download. If the hub is silent, those in the cache count."""
    if snapshot.commit and name.startswith(SCHEMES):
        sizes = file_sizes_in_store(name, snapshot.commit)
        return {file: size for file, size in sizes.items() if fnmatchcase(file, SHARD_PATTERN)}
    if snapshot.commit:
        with suppress(Exception):  # As in `fetch`, the errors share no base class.
            files = [
                file for file in HfApi().list_repo_tree(name, revision=snapshot.commit) if isinstance(file, RepoFile)
            ]
            return {file.path: file.size for file in files if fnmatchcase(file.path, SHARD_PATTERN)}
    return {path.name: path.stat().st_size for path in snapshot.folder.glob(SHARD_PATTERN) if path.is_file()}


def _explain_download_error(name: str, revision: str | None, error: Exception, noun: str) -> StartError:
    http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(http_error, RevisionNotFoundError):
        return StartError(f"{noun} {name!r} has no revision {revision!r} on the hub.")
    if isinstance(http_error, GatedRepoError):
        return StartError(f"{noun} {name!r} is gated: accept its terms on the hub, and set HF_TOKEN.")
    if isinstance(http_error, HfHubHTTPError) and http_error.response.status_code in NOT_FOUND_STATUSES:
        return StartError(f"{noun} {name!r} was not found: it is no folder, and the hub has no such model open to us.")

    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    # The Xet client gives the system's message, and no errno.
    if any(os.strerror(number) in cause for number in (errno.ENOSPC, errno.EDQUOT)):
        return StartError(f"{noun} {name!r} does not fit on the cache's disk: {cause}", Exit.DISK_FULL)
    return StartError(f"{noun} {name!r} is not in the cache and could not be downloaded: {cause}", Exit.UNAVAILABLE)
