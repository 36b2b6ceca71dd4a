"""Downloads blobs. A download goes on from where it broke off, in this process or in a later one."""

import hashlib
import os
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from filelock import FileLock

from specfleet_runtime.loading.stores.interface import Blob, StoreUnavailable

NUM_THREADS = 8
RETRY_DELAYS_SECONDS = (0.5, 2, 5)  # After attempts that got no further. The kubelet retries a pod for longer.


def download_all(blobs: list[Blob], folder: Path) -> None:
    """Saves each blob in the folder, under its key."""
    folder.mkdir(parents=True, exist_ok=True)
    # This pool's threads, unlike an executor's, do not keep a process that has been told to stop.
    with ThreadPool(NUM_THREADS) as pool:
        for _ in pool.imap_unordered(lambda blob: _download(blob, folder / blob.key), blobs):
            pass


def _download(blob: Blob, path: Path) -> None:
    # The ranks of a pod share the folder, and so do pods that have one volume.
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return
        partial = path.with_suffix(".partial")
        partial.touch()
        _fill_with_retries(blob, partial)

        if not _is_intact(blob, partial):
            partial.unlink()
            raise StoreUnavailable(f"{blob.name or 'a layer'} arrived with the wrong size or digest")
        partial.rename(path)


def _fill_with_retries(blob: Blob, partial: Path) -> None:
    delays = iter(RETRY_DELAYS_SECONDS)
    while (offset := partial.stat().st_size) < blob.size:
        try:
            _append_rest(blob, partial, offset)
            return
        except StoreUnavailable:
            if partial.stat().st_size > offset:
                delays = iter(RETRY_DELAYS_SECONDS)
                continue
            delay = next(delays, None)
            if delay is None:
                raise
            time.sleep(delay)


def _append_rest(blob: Blob, partial: Path, offset: int) -> None:
    with partial.open("ab") as file:
        for chunk in blob.read_from(offset):
            file.write(chunk)
            if file.tell() > blob.size:
                break
        file.flush()
        os.fsync(file.fileno())


def _is_intact(blob: Blob, path: Path) -> bool:
    if path.stat().st_size != blob.size:
        return False
    if blob.sha256 is None:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob.sha256
