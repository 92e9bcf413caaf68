"""Direct reads where Linux AIO or statx is unavailable."""

import ctypes
from unittest.mock import Mock

import pytest
from support.paths import get_data_file

import spann
from spann.storage import batched_io


@pytest.mark.usefixtures("direct_io_index")
@pytest.mark.parametrize("io", ["auto", "direct"])
def test_search_works_when_io_setup_fails(index_copy, index, queries, monkeypatch, io):
    create_context = Mock(return_value=False)
    monkeypatch.setattr(batched_io, "_create_context", create_context)
    monkeypatch.setattr("spann.dense.search.searcher.get_memory_limit", lambda: 1 << 20)
    with spann.Index.open(index_copy, io=io) as direct_index:
        assert direct_index.search(queries[0]).ids == index.search(queries[0]).ids
        actual = [hits.ids for hits in direct_index.search_batch(queries[:50])]
    assert actual == [hits.ids for hits in index.search_batch(queries[:50])]
    assert create_context.called


@pytest.mark.usefixtures("direct_io_index")
@pytest.mark.parametrize(("mask", "expected"), [(0x2000, 1024), (0x7FF, 4096)])
def test_alignment_is_from_statx_or_else_4096(index_path, monkeypatch, mask, expected):
    def call_statx(*arguments):
        ctypes.memmove(arguments[-1], batched_io._STATX_RESULT.pack(mask, 4, 1024), 256)

    with monkeypatch.context() as patch:
        patch.setattr(
            batched_io, "ctypes", Mock(wraps=ctypes, CDLL=lambda _: Mock(syscall=call_statx))
        )
        file = batched_io.DirectFile(get_data_file(index_path))
    assert file.create_reader(4096).alignment == expected
