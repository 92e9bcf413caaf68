"""Batched reads of byte ranges: by Linux AIO, which bypasses the page cache, or from a map."""

import contextlib
import ctypes
import logging
import mmap
import os
import platform
import struct
import weakref
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DamagedIndexError, UnsupportedError
from ..kernels.jit import Deferred, inline, jitable, kernel, types
from ..kernels.memory import get_address, round_up, view_memory
from .buffers import HUGE_PAGE, allocate_bytes
from .errors import ReadError

QUEUE_DEPTH = 64

_SYSCALL_NUMBERS = {"x86_64": (206, 207, 208, 209, 17, 332), "aarch64": (0, 1, 4, 2, 67, 291)}
_HAS_AIO = platform.system() == "Linux" and platform.machine() in _SYSCALL_NUMBERS
_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT, _PREAD, _STATX = _SYSCALL_NUMBERS.get(
    platform.machine(), (-1,) * 6
)
_syscall = Deferred(lambda: types.ExternalFunction("syscall", types.int64(*[types.int64] * 6)))

# Linux delays the reads of one io_submit call until all are prepared. With two per call, the disk
# serves one pair while the next is being prepared.
_READS_PER_SUBMIT = 2

_PENDING = -(2**62)
_BATCH_START, _BATCH_END, BYTES_READ, READS, _RING_POSITION, POLLS_LEFT = range(6)
_STATE_WORDS = 6
_READ_CACHE_ENTRIES = 4096

_DEFAULT_ALIGNMENT = 4096
_AT_EMPTY_PATH, _STATX_DIOALIGN = 0x1000, 0x2000
_STATX_RESULT = struct.Struct("I148xII96x")  # stx_mask, stx_dio_mem_align, stx_dio_offset_align


class BatchReader(NamedTuple):
    """One thread's I/O state. Fill `offsets` and `lengths`, then call `fetch_range` in order."""

    offsets: np.ndarray  # (requests,) int64
    lengths: np.ndarray  # (requests,) int64
    map_address: int  # the address of the file's memory map, or 0 for direct reads
    descriptor: int
    context: int  # aio_context_t, or 0 if io_setup failed
    alignment: int
    buffer: np.ndarray  # uint8
    iocbs: np.ndarray  # (QUEUE_DEPTH, 8) int64: struct iocb
    events: np.ndarray  # (QUEUE_DEPTH, 4) int64: struct io_event
    results: np.ndarray  # (QUEUE_DEPTH,) int64: bytes read, or -errno
    state: np.ndarray  # (_STATE_WORDS,) int64
    # (buckets, 3) int64: the file offset, size and ring position of earlier reads. If it is not
    # empty, `buffer` is a ring with monotonic positions, and ranges still in it are not reread.
    cache: np.ndarray


@kernel
def _create_context(out: np.ndarray) -> bool:
    return _syscall(_SETUP, QUEUE_DEPTH, get_address(out), 0, 0, 0) == 0


@kernel
def _destroy_context(context: int) -> None:
    """Destroy `context`. Block until its reads complete, so that their buffer can be freed."""
    _syscall(_DESTROY, context, 0, 0, 0, 0)


@jitable
def _prepare_batch(reader: BatchReader, first: int, count: int) -> int:
    """Fill iocbs for the requests from `first` that fit the queue and buffer. Return the count."""
    state, cache, capacity = reader.state, reader.cache, len(reader.buffer)
    tail = state[_RING_POSITION] if len(cache) else 0
    limit = tail + (capacity // 2 if len(cache) else capacity)
    queued = 0
    while first + queued < count and queued < QUEUE_DEPTH:
        offset, length = reader.offsets[first + queued], reader.lengths[first + queued]
        start = offset & -reader.alignment
        size = round_up(offset + length, reader.alignment) - start
        bucket = (start * 0x2545F4914F6CDD1D >> 32) & len(cache) - 1
        if (
            len(cache)
            and cache[bucket, 0] == start
            and cache[bucket, 1] >= size
            and cache[bucket, 2] >= limit - capacity
        ):
            position, reader.results[queued] = cache[bucket, 2], size
        else:
            position = tail if tail % capacity + size <= capacity else round_up(tail, capacity)
            if position + size > limit:
                break
            tail, reader.results[queued] = position + size, _PENDING
            state[BYTES_READ] += size
            state[READS] += 1
            if len(cache):
                cache[bucket, 0], cache[bucket, 1], cache[bucket, 2] = start, size, position
        iocb = reader.iocbs[queued]
        iocb[0] = queued  # aio_data, which the completion event returns
        iocb[2] = reader.descriptor << 32  # aio_fildes; the low bits are opcode 0, pread
        iocb[3] = get_address(reader.buffer) + position % capacity
        iocb[4], iocb[5] = size, start
        queued += 1
    state[_BATCH_START], state[_BATCH_END], state[_RING_POSITION] = first, first + queued, tail
    return queued


@jitable
def _submit_batch(reader: BatchReader, first: int, count: int) -> None:
    queued, pointers, pending = _prepare_batch(reader, first, count), reader.events[0], 0
    for index in range(queued):  # `events` is idle here, so it can hold the iocb pointers
        if reader.results[index] == _PENDING:
            pointers[pending] = get_address(reader.iocbs[index])
            pending += 1
        submitted = 0
        while submitted < pending and (pending == _READS_PER_SUBMIT or index == queued - 1):
            address = get_address(pointers) + 8 * submitted
            accepted = _syscall(_SUBMIT, reader.context, pending - submitted, address, 0, 0)
            if accepted <= 0:  # AIO is unavailable, so this read is synchronous
                iocb = view_memory(pointers[submitted], 8, np.int64)
                size = _syscall(_PREAD, reader.descriptor, iocb[3], iocb[4], iocb[5], 0)
                reader.results[iocb[0]], accepted = size, 1
            submitted += accepted
        pending -= submitted


@jitable
def _wait_for_read(reader: BatchReader, request: int, count: int) -> int:
    if request == 0 or request == reader.state[_BATCH_END]:
        _submit_batch(reader, request, count)
    index, events = request - reader.state[_BATCH_START], reader.events
    while reader.results[index] == _PENDING:
        min_events = int(reader.state[POLLS_LEFT] == 0)
        reader.state[POLLS_LEFT] -= 1 - min_events
        # A signal makes this return -1, and the loop retries.
        ready = _syscall(
            _GET_EVENTS, reader.context, min_events, QUEUE_DEPTH, get_address(events), 0
        )
        for i in range(ready):
            reader.results[events[i, 0]] = events[i, 2]
    padding = reader.offsets[request] - reader.iocbs[index, 5]
    if reader.results[index] < 0:
        raise ReadError
    if reader.results[index] < padding + reader.lengths[request]:
        raise DamagedIndexError
    return reader.iocbs[index, 3] + padding


@inline
def fetch_range(reader: BatchReader, request: int, count: int) -> int:
    """Return the data address for index `request` of `count`. It is valid until the next call."""
    if reader.map_address:
        reader.state[BYTES_READ] += reader.lengths[request]
        reader.state[READS] += 1
        return reader.map_address + reader.offsets[request]
    return _wait_for_read(reader, request, count)


def create_mapped_reader(address: int) -> BatchReader:
    return BatchReader(
        offsets=np.zeros(QUEUE_DEPTH, np.int64),
        lengths=np.zeros(QUEUE_DEPTH, np.int64),
        map_address=address,
        descriptor=-1,
        context=0,
        alignment=1,
        buffer=np.zeros(0, np.uint8),
        iocbs=np.zeros((QUEUE_DEPTH, 8), np.int64),
        events=np.zeros((QUEUE_DEPTH, 4), np.int64),
        results=np.zeros(QUEUE_DEPTH, np.int64),
        state=np.zeros(_STATE_WORDS, np.int64),
        cache=np.zeros((0, 3), np.int64),
    )


def add_read_cache(reader: BatchReader, max_read_bytes: int) -> BatchReader:
    """Return a copy of a direct `reader` that caches recent reads, valid for one transaction."""
    # An I/O batch may fill half the ring, and may have to wrap to its start for the largest read.
    ring = allocate_bytes(round_up(4 * max_read_bytes, HUGE_PAGE), wipe_on_fork=True)
    return reader._replace(buffer=ring, cache=np.zeros((_READ_CACHE_ENTRIES, 3), np.int64))


def _get_alignment(descriptor: int) -> int:
    """Return the alignment of direct reads, or 0 if the file supports none.

    A trial read cannot find it, because btrfs serves a misaligned read from the page cache.
    """
    result = ctypes.create_string_buffer(_STATX_RESULT.size)
    ctypes.CDLL(None).syscall(_STATX, descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, result)
    mask, *alignments = _STATX_RESULT.unpack(result.raw)  # all 0 if the call failed
    return max(alignments) if mask & _STATX_DIOALIGN else _DEFAULT_ALIGNMENT


@cache
def _log_missing_aio() -> None:
    logging.getLogger("spann").warning(
        "io_setup failed, so direct reads are serial; allow Linux AIO or raise fs.aio-max-nr"
    )


class DirectFile:
    """A file opened with O_DIRECT, to bypass the page cache. It closes when garbage collected."""

    def __init__(self, path: Path) -> None:
        if not _HAS_AIO:
            raise UnsupportedError('direct reads need Linux on x86-64 or Arm64; use io="cached"')
        with contextlib.suppress(OSError), mmap.mmap(-1, _DEFAULT_ALIGNMENT) as probe:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, self._descriptor)
            self._alignment = _get_alignment(self._descriptor)
            if 0 < self._alignment <= _DEFAULT_ALIGNMENT:
                os.preadv(self._descriptor, [probe], self._alignment)
                return
        raise UnsupportedError(f'the file system of {path} rejects O_DIRECT; use io="cached"')

    def create_reader(self, max_read_bytes: int) -> BatchReader:
        """Return a reader for one thread. It is valid while this object is referenced."""
        # A read into a huge page is one DMA transfer, against one per page for small pages.
        # Copy-on-write after a fork would split the huge page.
        buffer = allocate_bytes(round_up(max_read_bytes, HUGE_PAGE), wipe_on_fork=True)
        context = np.zeros(1, np.int64)
        if not _create_context(context):
            _log_missing_aio()
        reader = create_mapped_reader(0)._replace(
            descriptor=self._descriptor,
            context=int(context[0]),
            alignment=self._alignment,
            buffer=buffer,
        )
        release = weakref.finalize(reader.state, _release_aio, os.getpid(), reader.context, buffer)
        release.atexit = False
        return reader


def _release_aio(owner_pid: int, context: int, _buffer: np.ndarray) -> None:
    """Destroy `context`. The `_buffer` argument keeps the buffer alive until its reads complete."""
    if context and os.getpid() == owner_pid:  # a forked child does not inherit AIO contexts
        _destroy_context(context)
