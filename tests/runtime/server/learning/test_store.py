import os
import stat

from specfleet_runtime.server.learning.store import DrafterStore


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_it_keeps_the_two_latest_lineages_privately_and_touches_no_other_file(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "learned-x.safetensors.abandoned").touch()
    store = DrafterStore(tmp_path)
    for age, lineage in enumerate("abc"):
        for path in tmp_path.iterdir():
            os.utime(path, (0, min(path.stat().st_mtime, age)))
        store.save(lineage, lineage.encode())

    assert [store.load(lineage) for lineage in "abc"] == [b"", b"b", b"c"]
    assert names(tmp_path) == ["learned-b.safetensors", "learned-c.safetensors", "model.safetensors"]
    assert stat.S_IMODE((tmp_path / "learned-c.safetensors").stat().st_mode) == 0o600

    store.delete_all(keep="b")
    assert names(tmp_path) == ["learned-b.safetensors", "model.safetensors"]
    store.save("b", b"")
    assert names(tmp_path) == ["model.safetensors"]


def test_a_folder_that_cannot_be_used_is_only_logged(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = DrafterStore(tmp_path / "file" / "drafters")
    store.save("a", b"weights")
    assert store.load("a") == b""
    assert "Cannot write the learned drafter" in caplog.text
