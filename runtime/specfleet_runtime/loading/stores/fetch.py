"""Fetches a checkpoint from the store that its URL names."""

import errno
from pathlib import Path

from specfleet_api.pod import Exit, StartError
from specfleet_runtime.loading.stores.cache import StoreCache
from specfleet_runtime.loading.stores.interface import Store, StoreRefusal, StoreUnavailable

SCHEMES = ("s3://", "oci://")


def fetch_from_store(url: str, revision: str | None, patterns: list[str], noun: str) -> tuple[Path, str]:
    """Returns a folder that has the files that match `patterns`, and the commit that they belong to."""
    cache = StoreCache(url)
    if revision and cache.has(revision, patterns):
        return cache.folder(revision), revision

    try:
        listing = _open_store(url).resolve(revision)
        cache.fill(listing, patterns)
    except StoreRefusal as refusal:
        raise StartError(f"{noun} {url!r} {refusal}.") from refusal
    except (StoreUnavailable, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StartError(f"{noun} {url!r} does not fit on the cache's disk: {error}", Exit.DISK_FULL) from error
        raise StartError(f"{noun} {url!r} could not be downloaded: {error}", Exit.UNAVAILABLE) from error
    return cache.folder(listing.commit), listing.commit


def file_sizes_in_store(url: str, commit: str) -> dict[str, int]:
    """For a commit whose small files have been fetched."""
    return StoreCache(url).file_sizes(commit)


def _open_store(url: str) -> Store:
    """The clients are slow to import, and a start from the hub or from the cache needs neither."""
    scheme, _, location = url.partition("://")
    if scheme == "s3":
        from specfleet_runtime.loading.stores.s3 import S3Store

        return S3Store(location)

    from specfleet_runtime.loading.stores.oci import OciStore

    return OciStore(location)
