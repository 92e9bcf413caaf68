"""Interrupt a write to a sharded index between two of its shard requests."""

import itertools
from contextlib import contextmanager

import pytest

import spann
from spann.cluster.messages import ApplyRequest


@contextmanager
def open_interrupted_index(path, crash_step):
    """Yield a writable index whose request number `crash_step`, from 0, must be interrupted."""
    handle, steps = ApplyRequest.run_on_shard, itertools.count()

    def handle_or_crash(request, shard):
        if next(steps) == crash_step:
            raise KeyboardInterrupt
        return handle(request, shard)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(KeyboardInterrupt),
        spann.Index.open(path, writable=True) as index,
    ):
        patch.setattr(ApplyRequest, "run_on_shard", handle_or_crash)
        yield index
