"""Keeps a learned drafter in a folder, which other pods of the deployment may be writing to as well.

Serving never depends on the folder, so its errors are only logged. Every method blocks.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specfleet_runtime.server.learning.transfer import MAX_DRAFTER_BYTES

PREFIX = "learned-"  # No other file in the folder is touched.
SUFFIX = ".safetensors"
NUM_LINEAGES_KEPT = 2  # The one before is for a rollback.
ABANDONED_SECONDS = 600  # A partial file of this age was left by a pod that died while writing it.

log = logging.getLogger(__name__)


class DrafterStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, lineage: str) -> bytes:
        """Returns no bytes if there is no drafter."""
        with self._logging_errors("read"), self._path(lineage).open("rb") as file:
            return file.read(MAX_DRAFTER_BYTES)
        return b""

    def save(self, lineage: str, weights: bytes) -> None:
        """With no bytes, the lineage's drafter is deleted."""
        with self._logging_errors("write"):
            if not weights:
                self._path(lineage).unlink()
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            self._write(self._path(lineage), weights)
            self._prune()

    def delete_all(self, keep: str | None) -> None:
        """Another pod may already have stored a drafter of the lineage `keep`."""
        with self._logging_errors("delete"):
            for path in self._folder.glob(f"{PREFIX}*{SUFFIX}*"):
                if keep is None or not path.name.startswith(self._path(keep).name):
                    path.unlink(missing_ok=True)

    def _path(self, lineage: str) -> Path:
        return self._folder / f"{PREFIX}{lineage}{SUFFIX}"

    def _write(self, path: Path, weights: bytes) -> None:
        """No reader ever sees half a file, and only our own user can read it."""
        descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(weights)
                file.flush()
                os.fsync(descriptor)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _prune(self) -> None:
        oldest_first = sorted(self._folder.glob(f"{PREFIX}*{SUFFIX}"), key=lambda path: path.stat().st_mtime)
        for path in oldest_first[:-NUM_LINEAGES_KEPT]:
            path.unlink()
        for path in self._folder.glob(f"{PREFIX}*{SUFFIX}.*"):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()

    @contextmanager
    def _logging_errors(self, verb: str) -> Iterator[None]:
        try:
            with suppress(FileNotFoundError):
                yield
        except OSError as error:
            log.warning("Cannot %s the learned drafter in %s: %s", verb, self._folder, error.strerror)
