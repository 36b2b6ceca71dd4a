"""Keeps the hub's cache from filling up with downloads that will never finish."""

import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

# The library names a partial file ETAG.RANDOM.incomplete, and never resumes it.
PARTIAL_FILES = "models--*/blobs/*.????????.incomplete"
# Some shared file systems grant every lock, so a file that is still being written is recognized by its time too.
MIN_IDLE_SECONDS = 10.0
LOCK_WAIT_SECONDS = 0.01


def remove_abandoned_downloads() -> None:
    """A process that is killed leaves its partial files behind. One that is still downloading holds a lock for each."""
    cache = Path(constants.HF_HUB_CACHE)
    for path in cache.glob(PARTIAL_FILES):
        etag = path.name.partition(".")[0]
        lock = cache / ".locks" / path.parent.parent.name / f"{etag}.lock"
        # The lock may be held, the cache read-only, or the file gone.
        with suppress(OSError), WeakFileLock(lock, timeout=LOCK_WAIT_SECONDS):
            if time.time() - path.stat().st_mtime >= MIN_IDLE_SECONDS:
                path.unlink()
