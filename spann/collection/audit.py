"""Audit a sample of live queries against exact search, and correct targets that fall short.

A correction only raises the recall that is asked of the engine. Queries stay in memory.
"""

import logging
import threading
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from ..config import DEFAULT_RECALL, SearchOptions
from ..errors import IndexClosedError, SpannError
from ..ingest.queries import check_query
from ..query.recall import compute_recall
from ..results import Hits, RecallAudit
from ..storage.manifest import write_atomically
from ..system import lower_thread_priority
from ..wire import dump_json
from .backend import CollectionBackend, CollectionReader

_FILE_NAME = "audit.json"
_SAMPLE_SIZE, _SAMPLES_PER_BATCH = 256, 64
_MIN_SAMPLES_PER_TARGET, _MAX_TARGETS = 40, 8
_MAX_K, _MAX_FILTER_BYTES = 100, 4096
_SAMPLE_INTERVAL_SECONDS = 0.005
_PAUSE_SECONDS = 10.0  # after opening and after each audit, before sampling starts
_TIME_SHARE = 0.01
_VALUES_PER_BATCH, _VALUES_PER_SCAN = 1 << 17, 1 << 23  # of queries, and of rows in one transaction
_VALUES_PER_SECOND, _PRODUCTS_PER_SECOND = 1e8, 1e10  # cautious speeds of an exact scan
_CLOSE_TIMEOUT_SECONDS = 1.0
_MISS_RATE_FACTORS = 0.5 ** np.arange(7)

_log = logging.getLogger("spann")


class _Sample(NamedTuple):
    vector: np.ndarray  # float32
    k: int
    target: float
    filter_json: bytes


class RecallAuditor:
    """Runs a handle's searches with the current corrections, and audits them in a thread."""

    def __init__(self, backend: CollectionBackend, is_writable: bool) -> None:
        assert backend.path
        self._backend, self._path, self._is_writable = backend, backend.path, is_writable
        self._samples: dict[int, _Sample] = {}
        self._mutex, self._stopping = threading.Lock(), threading.Event()
        self._resume_time = monotonic()  # the earliest at which work so far is within its share
        self._next_sample_time = self._resume_time + _PAUSE_SECONDS
        self._thread: threading.Thread | None = None
        self._set_audits(_load_audits(self._path / _FILE_NAME))

    def _set_audits(self, audits: list[RecallAudit]) -> None:
        self.audits = audits[-_MAX_TARGETS:]
        self._corrections = {a.target: a.setting for a in self.audits if a.setting > a.target}

    def search(self, reader: CollectionReader, query: Any, options: SearchOptions) -> Hits:
        hits = reader.search(
            query, self._correct_options(options) if self._corrections else options
        )
        if monotonic() >= self._next_sample_time:
            self._record_queries(check_query(query, reader.dim), options)
        return hits

    def search_batch(
        self, reader: CollectionReader, queries: Any, options: SearchOptions
    ) -> list[Hits]:
        vectors = reader.encode(queries)
        results = reader.search_batch(vectors, self._correct_options(options))
        if results and monotonic() >= self._next_sample_time:
            chunk = next(vectors.read_chunks())
            self._record_queries(chunk[:: -(-len(chunk) // _SAMPLES_PER_BATCH)], options)
        return results

    def _correct_options(self, options: SearchOptions) -> SearchOptions:
        k, recall, nprobe, exact, *flags, _ = options
        target = DEFAULT_RECALL if recall is None else recall
        setting = self._corrections.get(target) if isinstance(target, float) else None
        if setting and nprobe is None and exact is False:
            return tuple.__new__(SearchOptions, (k, setting, None, False, *flags, target))
        return options

    def _record_queries(self, vectors: np.ndarray, options: SearchOptions) -> None:
        """Add queries that have succeeded to the sample, and start the audit once it is full."""
        self._next_sample_time = monotonic() + _SAMPLE_INTERVAL_SECONDS
        settings = options.parse_settings()
        if settings.exact or settings.nprobe or settings.recall == 1:
            return
        filter_json = dump_json(options.filter, "filter")
        if len(filter_json) > _MAX_FILTER_BYTES or not self._mutex.acquire(blocking=False):
            return
        try:
            if self._thread and self._thread.is_alive():  # never so in a forked child
                self._next_sample_time += _PAUSE_SECONDS
                return
            details = min(settings.k, _MAX_K), settings.recall or DEFAULT_RECALL, filter_json
            for vector in vectors.astype(np.float32):  # a repeated query counts once
                self._samples[hash((vector.tobytes(), details[1:]))] = _Sample(vector, *details)
            if len(self._samples) >= _SAMPLE_SIZE:
                samples, self._samples = list(self._samples.values()), {}
                thread = threading.Thread(target=self._run_audit, args=[samples], daemon=True)
                thread.start()
                self._thread = thread
        except RuntimeError as error:  # a search must not fail because no thread can start
            _log.warning("the recall audit of %s did not start: %s", self._path, error)
        finally:
            self._mutex.release()

    def _run_audit(self, samples: list[_Sample]) -> None:
        lower_thread_priority()
        try:
            recalls: dict[float, list[np.ndarray]] = {}
            for sample, exact_keys in self._find_exact_keys(samples):
                recalls.setdefault(sample.target, []).append(
                    self._sweep_settings(sample, exact_keys)
                )
            self._publish_audits(recalls)
        except IndexClosedError:
            pass
        except (SpannError, OSError) as error:
            _log.warning("the recall audit of %s failed: %s", self._path, error)
        finally:
            self._resume_time = max(self._resume_time, monotonic())  # unused time does not add up
            self._next_sample_time = monotonic() + _PAUSE_SECONDS

    def _wait_until(self, deadline: float) -> None:
        if self._stopping.wait(deadline - monotonic()):
            raise IndexClosedError(f"the index at {self._path} was closed during its audit")

    def _find_exact_keys(self, samples: list[_Sample]) -> Iterator[tuple[_Sample, np.ndarray]]:
        """Yield each sample with its neighbors' keys. The caller's time counts as the audit's."""
        stats, groups = self._backend.get_stats(), dict[bytes, list[_Sample]]()
        for sample in samples:
            groups.setdefault(sample.filter_json, []).append(sample)
        for group in groups.values():
            for batch in batched(group, _VALUES_PER_BATCH // stats.dim, strict=False):
                value_seconds = 1 / _VALUES_PER_SECOND + len(batch) / _PRODUCTS_PER_SECOND
                estimate = stats.count * stats.dim * value_seconds
                self._wait_until(self._resume_time + estimate / _TIME_SHARE)
                start_time = monotonic()
                try:
                    yield from zip(batch, self._scan_rows(batch), strict=True)
                finally:
                    self._resume_time += (monotonic() - start_time) / _TIME_SHARE

    def _scan_rows(self, batch: tuple[_Sample, ...]) -> np.ndarray:
        """Scan in short transactions, since a long one delays writes and the reuse of pages."""
        queries, k = np.array([s.vector for s in batch]), max(sample.k for sample in batch)
        filter_, row_count = from_json(batch[0].filter_json), _VALUES_PER_SCAN // queries.shape[1]
        keys, start, is_last = np.zeros((len(batch), 0)), 0, False
        while not is_last:
            self._wait_until(0)
            with self._backend.open_reader() as reader:
                part, is_last = reader.scan_rows(queries, k, filter_, start, start + row_count)
            keys, start = np.sort(np.hstack([keys, part]))[:, :k], start + row_count
        return keys

    def _sweep_settings(self, sample: _Sample, exact_keys: np.ndarray) -> np.ndarray:
        """Return the sample's recall at each of `_list_settings`."""
        vector, k, target, filter_json = sample
        options = SearchOptions(k, None, None, False, from_json(filter_json), False, False, target)
        recalls = np.ones(len(_MISS_RATE_FACTORS))
        for i, setting in enumerate(_list_settings(target)):
            self._wait_until(0)
            with self._backend.open_reader() as reader:
                hits = reader.search(vector, options._replace(recall=setting))
            recalls[i] = compute_recall(hits, exact_keys[:k], reader.metric)
            if recalls[i] == 1:  # a higher setting only adds lists and shards
                break
        return recalls

    def _publish_audits(self, recalls: dict[float, list[np.ndarray]]) -> None:
        previous = self._corrections
        audits = {
            target: _choose_setting(target, previous.get(target, target), np.array(rows))
            for target, rows in recalls.items()
            if len(rows) >= _MIN_SAMPLES_PER_TARGET
        }
        self._set_audits([*(a for a in self.audits if a.target not in audits), *audits.values()])
        if self._corrections != previous:
            _log.warning("the recall corrections of %s are now %s", self._path, self._corrections)
            if self._is_writable:
                with write_atomically(self._path / _FILE_NAME) as file:
                    file.write(to_json(self.audits))

    def close(self) -> None:
        """Stop the audit after its current read."""
        self._stopping.set()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(_CLOSE_TIMEOUT_SECONDS)


class AuditedReader:
    """A reader whose searches go through `auditor`."""

    def __init__(self, reader: CollectionReader, auditor: RecallAuditor) -> None:
        self._reader, self._auditor = reader, auditor

    def search(self, query: Any, options: SearchOptions) -> Hits:
        return self._auditor.search(self._reader, query, options)

    def search_batch(self, queries: Any, options: SearchOptions) -> list[Hits]:
        return self._auditor.search_batch(self._reader, queries, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def __enter__(self) -> AuditedReader:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._reader.__exit__(*exception)


def _list_settings(target: float) -> list[float]:
    return (target + (1 - target) * (1 - _MISS_RATE_FACTORS)).tolist()


def _choose_setting(target: float, current: float, recalls: np.ndarray) -> RecallAudit:
    """`recalls` has the shape (samples, settings).

    The setting changes only on strong evidence, since paging relies on repeatable results.
    """
    settings, means = _list_settings(target), recalls.mean(axis=0)
    errors = recalls.std(axis=0) / np.sqrt(len(recalls))
    index = int(np.searchsorted(settings[:-1], current))
    passing = np.flatnonzero(means - errors >= target).tolist()
    if means[index] + 2 * errors[index] < target:
        higher = [i for i in passing if i > index]
        chosen = min(higher, default=index + int(means[index:].argmax()))
    else:
        chosen = min([index, *passing])
    return RecallAudit(
        target=target, recall=float(means[index]), queries=len(recalls), setting=settings[chosen]
    )


def _load_audits(path: Path) -> list[RecallAudit]:
    try:
        return list(map(RecallAudit.model_validate, from_json(path.read_bytes())))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        _log.warning("%s is ignored, and recall will be audited again: %s", path, error)
        return []
