"""A kernel cache that another version of the sources left behind."""

import pickle

import numba

from spann.kernels.compiler import _CacheFiles


def test_index_that_names_a_removed_module_is_replaced(tmp_path):
    stale_index = b"cremoved_module\nRemovedClass\n."
    (tmp_path / "kernel.nbi").write_bytes(pickle.dumps(numba.__version__) + stale_index)
    files = _CacheFiles([str(tmp_path)], "kernel")
    assert files.load("signature") is None
    files.save("signature", "code")
    assert files.load("signature") == "code"
