"""A kernel runs whatever state its cache on disk is in."""

import contextlib
import resource

import numba
import pytest

from specfleet_kernels.cpu import compiler


def compile_anew():
    """As a new process would. Returns whether the kernel came from the cache."""

    def nothing(task: int, scratch: int) -> None:
        pass

    compiled = compiler.CpuKernel(nothing).compile()
    compiled.ctypes(0, 0)
    return bool(compiled.cache_hits)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiler._warn_of_unusable_cache.cache_clear()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_entry_is_compiled_again_and_repaired(tmp_path, caplog, suffix, share):
    assert [compile_anew(), compile_anew()] == [False, True]
    (entry,) = tmp_path.rglob(f"*.{suffix}")
    entry.write_bytes(entry.read_bytes()[: int(entry.stat().st_size * share)])
    assert [compile_anew(), compile_anew(), compile_anew()] == [False, False, True]
    assert caplog.text.count("their cache cannot be used") == 1


@contextlib.contextmanager
def no_file_may_grow():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_cache_that_takes_no_more_bytes_is_one_warning(caplog):
    with no_file_may_grow():
        assert [compile_anew(), compile_anew()] == [False, False]
    assert caplog.text.count("their cache cannot be used (File too large)") == 1


def test_with_no_writable_folder_a_kernel_is_compiled_in_memory(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file/cache"))
    # In an image, the other places that numba tries are on the read-only root.
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    assert not compile_anew()
    assert "their cache cannot be used" in caplog.text
