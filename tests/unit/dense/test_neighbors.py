"""Neighbor lists, which only long vectors have, and the compact setting, which omits them."""

import shutil

import numpy as np
import pytest
from support.oracle import check_hits
from support.topics import Topics, assert_recall_holds

import spann
from spann.dense.neighbors.selection import NO_ROW, add_reverse_neighbors, order_by_diversity
from spann.storage.directory import IndexDirectory
from spann.storage.layout import get_row_bytes
from spann.storage.manifest import read_manifest
from spann.storage.rows import write_neighbors

ROW_COUNT, QUERY_COUNT = 12_000, 300
BUILT, NEW = range(30), range(30, 35)
EMBEDDING = np.linalg.qr(np.random.default_rng(0).normal(size=(320, 64)))[0].T.astype("f4")


class LongTopics(Topics):
    def __init__(self, seed):
        super().__init__(35, latent_dim=32, separation=0.4)
        self.rng = np.random.default_rng(seed)

    def sample_labeled(self, labels):
        return super().sample_labeled(labels) @ EMBEDDING


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("long") / "index", LongTopics(1).sample(ROW_COUNT, BUILT)
    payloads = [{"n": row % 10} for row in range(ROW_COUNT)]
    spann.Index.build(path, rows, payloads=payloads, metric="l2").close()
    return path, rows


@pytest.fixture
def long_index(built, tmp_path):
    with spann.Index.open(shutil.copytree(built[0], tmp_path / "copy"), writable=True) as index:
        yield index, built[1], LongTopics(2)


def read_meta(index):
    with IndexDirectory(index.path).begin_read() as txn:
        return txn.version.meta


def get_mean_bytes(index, queries):
    return np.mean([hits.cost.bytes_read for hits in index.search_batch(queries)])


def test_recall_holds_for_ordinary_mixed_and_filtered_queries(long_index):
    index, rows, topics = long_index
    queries = topics.sample(QUERY_COUNT, BUILT)
    check_hits(index.search(queries[0]), rows, queries[0], "l2", 10)
    assert_recall_holds(index, rows, queries, tolerance=0)
    assert_recall_holds(index, rows, (queries + queries[::-1]) / 2)
    for limit in (2, 6):  # below and above the selectivity at which neighbor lists are followed
        ids = np.flatnonzero(np.arange(ROW_COUNT) % 10 < limit)
        condition = {"key": "n", "range": {"lt": limit}}
        assert_recall_holds(index, rows[ids], queries, ids, filter=condition)


def test_direct_reads_give_the_same_hits(built):
    queries = LongTopics(2).sample(50, BUILT)
    expected = spann.Index.open(built[0], io="cached").search_batch(queries)
    try:
        assert spann.Index.open(built[0], io="direct").search_batch(queries) == expected
    except spann.UnsupportedError as error:
        pytest.skip(str(error))


def test_recall_holds_for_rows_that_have_no_neighbor_list(long_index):
    index, rows, topics = long_index
    added = np.vstack([topics.sample(1000, NEW), topics.sample(1500, BUILT)])
    index.upsert(range(ROW_COUNT, ROW_COUNT + len(added)), added)
    index.settle()
    assert read_meta(index).linked_rows < read_meta(index).row_count
    for topic_range in (NEW, BUILT):
        queries = topics.sample(QUERY_COUNT, topic_range)
        assert_recall_holds(index, np.vstack([rows, added]), queries)


def test_maintenance_relinks_after_many_changes(long_index):
    index, rows, topics = long_index
    added, queries = topics.sample(2500, BUILT), topics.sample(QUERY_COUNT, BUILT)
    index.delete(range(5000))
    index.upsert(range(ROW_COUNT, ROW_COUNT + len(added)), added)
    ids, rows = np.arange(5000, ROW_COUNT + len(added)), np.vstack([rows[5000:], added])
    assert_recall_holds(index, rows, queries, ids)
    index.settle()
    assert read_meta(index).linked_rows == read_meta(index).row_count
    index.verify()
    assert index.get([5000])[0].payload == {"n": 0}
    assert_recall_holds(index, rows, queries, ids)


def test_interrupted_relink_resumes_where_it_stopped(long_index, monkeypatch):
    index, starts = long_index[0], []

    def fail_second_write(txn, first_row, neighbors):
        starts.append(first_row)
        if len(starts) == 2:
            raise spann.StorageError("interrupted")
        write_neighbors(txn, first_row, neighbors)

    monkeypatch.setattr("spann.shard.writer.Writer.run_background_job", lambda _: None)
    monkeypatch.setattr("spann.shard.linking.write_neighbors", fail_second_write)
    index.stop_writing()
    index.delete(range(5000))
    with pytest.raises(spann.StorageError, match="interrupted"):
        index.settle()
    index.stop_writing()
    index.settle()
    assert starts[2] == starts[1] > 0 and read_meta(index).relink_next == 0
    assert read_meta(index).linked_changes == read_meta(index).changes


def test_near_duplicates_do_not_satisfy_the_check_by_linking_to_each_other(build_index):
    topics = LongTopics(3)
    duplicates = np.repeat(topics.sample(400, NEW), 10, axis=0)
    duplicates += 0.02 * topics.rng.normal(size=duplicates.shape)
    rows = np.vstack([topics.sample(8000, BUILT), duplicates])
    assert_recall_holds(build_index(rows), rows, topics.sample(QUERY_COUNT, NEW))


def test_compact_index_is_smaller_and_stays_compact(built, build_index, tmp_path):
    path, rows = built
    index, queries = build_index(rows, compact=True), LongTopics(2).sample(QUERY_COUNT, BUILT)
    assert index.stats().disk_bytes < 1.3 * rows.nbytes
    assert get_mean_bytes(spann.Index.open(path), queries) < get_mean_bytes(index, queries)
    assert_recall_holds(index, rows, queries, tolerance=0)
    index.delete(range(500, ROW_COUNT))
    index.optimize()
    rebuilt = spann.Index.build(tmp_path / "rebuilt", [index.path])
    assert read_meta(index).layout.is_compact and read_meta(rebuilt).layout.is_compact


def test_corrupt_neighbor_list_is_named(built, tmp_path):
    path = shutil.copytree(built[0], tmp_path / "copy")
    with IndexDirectory(built[0]).begin_read() as txn:
        row_bytes = get_row_bytes(txn.version.meta.layout.spec)
        offset = int(txn.version.tables.block_offsets[0]) + row_bytes + 100
    with (path / read_manifest(path).data_file).open("r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1]))
    with pytest.raises(spann.DamagedIndexError, match="neighbor list of row 0 fails"):
        spann.Index.open(path).verify()


def test_diverse_order_prefers_another_direction_to_a_nearer_duplicate():
    points = np.zeros((5, 32), np.float32)
    points[1:, :2] = [[1.1, 0], [1, 0], [0, 1.3], [-3, 0]]
    candidates = np.array([[4, 1, NO_ROW, 0, 2, 3]])
    order_by_diversity(points, np.array([0]), candidates, 4)
    assert candidates.tolist() == [[2, 3, 1, 4, NO_ROW, NO_ROW]]


def test_reverse_neighbors_precede_later_choices():
    forward = np.array([[11, 12], [12, 99], [11, 10], [10, NO_ROW]])
    expected = [[11, 13], [12, 10], [11, 10], [10, NO_ROW]]
    assert add_reverse_neighbors(forward, 10).tolist() == expected
