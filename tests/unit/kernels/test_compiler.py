"""The kernel cache when its directories cannot be written."""

import errno

from numba.core.caching import IndexDataCacheFile

from spann.kernels import compiler


def increment(value):
    return value + 1


def test_kernels_run_without_a_writable_cache_and_load_from_a_read_only_one(tmp_path, monkeypatch):
    def count_cache_hits(*directories):
        monkeypatch.setattr(compiler, "_list_cache_directories", lambda _: [*map(str, directories)])
        dispatcher = compiler.make_cached_dispatcher(increment)
        assert dispatcher(1) == 2
        return dispatcher.stats.cache_hits.total()

    def reject_write(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    (tmp_path / "file").touch()
    unwritable, writable = tmp_path / "file" / "cache", tmp_path / "cache"
    assert count_cache_hits(unwritable) == count_cache_hits(unwritable, writable) == 0
    monkeypatch.setattr(IndexDataCacheFile, "save", reject_write)
    assert count_cache_hits(tmp_path / "empty") == 0
    assert count_cache_hits(tmp_path / "empty", writable) == 1
