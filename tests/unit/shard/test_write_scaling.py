"""The work of a write, and of following one, does not depend on the size of the collection."""

import tracemalloc

import numpy as np
import pytest
from support.oracle import make_embeddings

import spann
from spann.dense.centroids import graph
from spann.dense.centroids.repair import repair_graph, sample_entry_points
from spann.dense.centroids.vectors import deactivate_centroids, encode_centroids, get_active_mask
from spann.dense.maintenance.flush import flush_deltas
from spann.shard.writer import Writer
from spann.storage import buffers
from spann.storage.directory import IndexDirectory
from spann.storage.page_checksums import PageChecksums
from spann.storage.store import ReadTransaction

PADDING = 1_000_000


@pytest.fixture
def no_background_jobs(monkeypatch):
    monkeypatch.setattr(Writer, "run_background_job", lambda _: None)


@pytest.mark.usefixtures("no_background_jobs")
def test_writes_allocate_nothing_in_proportion_to_the_arrays(build_index, monkeypatch):
    """Each padded array has at least PADDING bytes, so a copy or a mask of one would show."""
    vectors = make_embeddings(3000, 8)
    index = build_index(vectors[:2500])
    store = IndexDirectory(index.path).get_store()
    meta_pages = store.database.file.read_meta_pages
    with ReadTransaction(store) as txn:
        followed = txn.load_version(meta_pages()[txn.version.number % 2], None)

    def write_and_follow(row):
        nonlocal followed
        index.upsert([row], vectors[row : row + 1])
        index.upsert([row - 2500], vectors[row : row + 1])
        index.delete([row - 2000])
        with store.begin_write() as txn:
            flush_deltas(txn, is_idle=True)
        with ReadTransaction(store) as txn:
            followed = txn.load_version(meta_pages()[txn.version.number % 2], followed)
        assert row in index.search(vectors[row], 2, nprobe=4).ids

    def measure_peak_bytes(first_row):
        for row in range(first_row, first_row + 5):  # these allocate the spare buffers
            write_and_follow(row)
        tracemalloc.start()
        try:
            for row in range(first_row + 5, first_row + 10):
                write_and_follow(row)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(buffers, "_MIN_MMAP_BYTES", 2**62)  # tracemalloc does not see mmap
    with index:
        unpadded_bytes = measure_peak_bytes(2500)
        with store.begin_write() as txn:
            for name in (
                "live",
                "stored",
                "block_offsets",
                "newest",
                "list_offsets",
                "list_counts",
            ):
                txn.grow_array(name, PADDING)
        assert measure_peak_bytes(2510) < unpadded_bytes + PADDING / 2


def test_page_checksums_match_a_dict_and_share_their_base():
    rng, table, expected, bases = np.random.default_rng(0), PageChecksums(), {}, []
    for step in range(200):
        numbers = rng.permutation(20_000)[: 20 if step else 10_000].tolist()
        log = [n << 32 | expected.pop(n) for n in numbers if n in expected]
        added = {n: int(rng.integers(1, 2**32)) for n in numbers if rng.random() < 0.7}
        expected |= added
        table = table.replay_log(np.array(log + [n << 32 | c for n, c in added.items()]))
        checksums = [expected.get(number, 0) for number in numbers]
        assert table.get_checksums(np.array(numbers)).tolist() == checksums
        assert list(map(table.get_checksum, numbers)) == checksums
        bases.append(table.base)
    assert table.list_entries().tolist() == sorted(n << 32 | c for n, c in expected.items())
    assert table[2:] == (len(expected), sum(expected.values()) % 2**32)
    assert len(set(map(id, bases))) < 10


@pytest.mark.parametrize("distinct_count", [3000, 10])
def test_local_repair_keeps_every_centroid_reachable(distinct_count, monkeypatch):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(distinct_count, 32)) + 30 * rng.normal(size=(10, 32)).repeat(
        distinct_count // 10, 0
    )
    centroids = graph.build_graph(encode_centroids(rng.choice(points, 3000), False), 32, rng)
    graph.connect_graph(centroids)
    monkeypatch.delattr(graph, "connect_graph")  # it traverses the whole graph
    for _ in range(20):
        old = centroids._replace(links=centroids.links.copy())
        moved = rng.permutation(3000)[:30]
        removed = np.setdiff1d(np.flatnonzero(get_active_mask(centroids)), moved)
        removed = rng.permutation(removed)[:100]
        centroids.records[moved] = encode_centroids(rng.choice(points, 30), False)
        deactivate_centroids(centroids, removed)
        centroids = centroids._replace(entry_points=sample_entry_points(centroids, rng))
        changed = repair_graph(centroids, old, moved, removed)
        assert not len(graph.find_unreachable_centroids(centroids))
        assert set(np.flatnonzero((centroids.links != old.links).any(axis=1))) <= set(changed)


@pytest.mark.usefixtures("no_background_jobs")
def test_close_calibrates_only_after_many_changes_of_its_own(index_copy, rows, monkeypatch):
    monkeypatch.setattr("spann.shard.writer._MAX_ROWS_AT_CLOSE", 0)
    calibrations = []
    monkeypatch.setattr(Writer, "tune", lambda _: calibrations.append(1) or stop_settling())

    def stop_settling():
        raise spann.StorageError("calibration began")

    with spann.Index.open(index_copy, writable=True) as index:
        index.delete(range(3000))
    assert len(calibrations) == 1
    with spann.Index.open(index_copy, writable=True) as index:
        index.upsert([0], rows[:1])
    assert len(calibrations) == 1
    with spann.Index.open(index_copy) as index:
        assert index.stats().unfolded_entries == 0
