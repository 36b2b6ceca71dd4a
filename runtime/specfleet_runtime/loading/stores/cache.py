"""Keeps what has been downloaded from one place in a store, as the hub's cache does for one model.

blobs/KEY              A file's bytes. Commits share the files that did not change.
snapshots/COMMIT/      The checkpoint's files that have been asked for so far.
listings/COMMIT.json   The size of each of its files. With it, a pinned start needs no store.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from filelock import FileLock
from huggingface_hub import constants

from specfleet_runtime.loading.stores import layers
from specfleet_runtime.loading.stores.download import download_all
from specfleet_runtime.loading.stores.interface import Blob, Listing, is_loadable, matches


class StoreCache:
    def __init__(self, url: str) -> None:
        # This lies under HF_HOME, so a volume that keeps the hub's models keeps these too.
        self._root = Path(constants.HF_ASSETS_CACHE, "specfleet", hashlib.sha256(url.encode()).hexdigest()[:32])
        self._blobs = self._root / "blobs"

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / _file_name(commit)

    def file_sizes(self, commit: str) -> dict[str, int]:
        """By name, whether or not they have been downloaded. It is empty for a commit that was never fetched."""
        try:
            return dict(json.loads(self._listing_file(commit).read_bytes()))
        except (OSError, ValueError):
            return {}

    def has(self, commit: str, patterns: list[str]) -> bool:
        names = self.file_sizes(commit)
        return bool(names) and all((self.folder(commit) / name).exists() for name in names if matches(name, patterns))

    def fill(self, listing: Listing, patterns: list[str]) -> None:
        if self.has(listing.commit, patterns):
            return
        blobs = [blob for blob in listing.blobs if blob.is_archive or is_loadable(PurePosixPath(blob.name).name)]
        if any(blob.is_archive for blob in blobs):
            self._unpack_all(listing.commit, blobs)
        else:
            self._link_files(listing.commit, blobs, patterns)

    def _link_files(self, commit: str, blobs: list[Blob], patterns: list[str]) -> None:
        blobs_by_path = {PurePosixPath(blob.name): blob for blob in blobs}
        source_folder = layers.checkpoint_folder(blobs_by_path)
        files = {path.name: blob for path, blob in blobs_by_path.items() if path.parent == source_folder}
        wanted = {name: blob for name, blob in files.items() if matches(name, patterns)}
        download_all(list(wanted.values()), self._blobs)

        folder = self.folder(commit)
        folder.mkdir(parents=True, exist_ok=True)
        for name, blob in wanted.items():
            with suppress(FileExistsError):
                (folder / name).symlink_to(Path("../../blobs", blob.key))
        self._save_listing(commit, {name: blob.size for name, blob in files.items()})

    def _unpack_all(self, commit: str, blobs: list[Blob]) -> None:
        """An archive cannot be read in part, so the weights come with the small files."""
        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / "unpacking.lock"):
            if self.has(commit, ["*"]):
                return
            download_all(blobs, self._blobs)

            tree = self._root / "unpacking"
            shutil.rmtree(tree, ignore_errors=True)
            for index, blob in enumerate(blobs):
                self._apply_layer(blob, tree)
                # It is deleted at once, so that the disk need not hold the model twice.
                if blob.is_archive and all(later.key != blob.key for later in blobs[index + 1 :]):
                    (self._blobs / blob.key).unlink()

            paths = (PurePosixPath(path.relative_to(tree)) for path in tree.rglob("*"))
            source_folder = tree / layers.checkpoint_folder(paths)
            folder = self.folder(commit)
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(exist_ok=True)
            source_folder.rename(folder)
            shutil.rmtree(tree, ignore_errors=True)
            self._save_listing(commit, {path.name: path.stat().st_size for path in folder.iterdir()})

    def _apply_layer(self, blob: Blob, tree: Path) -> None:
        if blob.is_archive:
            layers.apply_archive(self._blobs / blob.key, tree)
            return
        path = layers.path_within(tree, blob.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.hardlink_to(self._blobs / blob.key)

    def _listing_file(self, commit: str) -> Path:
        return self._root / "listings" / f"{_file_name(commit)}.json"

    def _save_listing(self, commit: str, sizes: dict[str, int]) -> None:
        if self.file_sizes(commit) == sizes:  # Another rank may be reading it.
            return
        path = self._listing_file(commit)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(sizes))


def _file_name(commit: str) -> str:
    return quote(commit.replace(":", "-"), safe="")
