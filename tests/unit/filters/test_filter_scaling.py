"""The work of a selective filter, and of a write, does not grow with the collection."""

import tracemalloc

import numpy as np
import pytest

import spann
from spann.filters import matcher
from spann.storage import term_reads
from spann.storage.transactions import WriteTransaction

SIZES, MATCH_COUNT = (8_000, 80_000), 100


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    indexes, rng = [], np.random.default_rng(0)
    for size in SIZES:
        payloads = [
            {"n": n, "group": n // MATCH_COUNT, "is_odd": n % 2 == 1, "text": f"w{n // 100} all"}
            for n in rng.permutation(size).tolist()
        ]
        path, vectors = tmp_path_factory.mktemp("scaling") / "index", rng.normal(size=(size, 2))
        indexes.append(index := spann.Index.build(path, vectors, None, payloads, "l2", copies=2))
        for key in payloads[0]:
            index.create_payload_index(key, text=key == "text")
    yield indexes
    for index in indexes:
        index.close()


def match(key, **operand):
    return {"key": key, "match": operand}


FILTERS = {
    "value": lambda i: match("group", value=i),
    "any": lambda i: match("n", any=list(range(i, 8000, 80))),
    "range": lambda i: {"key": "n", "range": {"gte": i, "lt": i + MATCH_COUNT}},
    "text": lambda i: match("text", text=f"all w{i}"),
    "has_id": lambda i: {"has_id": list(range(i, 8000, 80))},
    "and wide range": lambda i: {
        "must": [{"key": "n", "range": {"gte": i}}, match("group", value=i)]
    },
    "and not": lambda i: {"must_not": match("is_odd", value=True), "must": match("group", value=i)},
    "and no index": lambda i: {"must": [{"is_empty": {"key": "x"}}, match("group", value=i)]},
}


@pytest.mark.parametrize("name", FILTERS)
def test_new_filter_reads_and_allocates_little_at_any_size(indexes, monkeypatch, name):
    value_sizes, payload_counts = [], []
    strip_checksum, iterate_payloads = term_reads.strip_checksum, matcher.iterate_payloads
    monkeypatch.setattr(
        term_reads,
        "strip_checksum",
        lambda k, v: value_sizes.append(len(v)) or strip_checksum(k, v),
    )
    monkeypatch.setattr(
        matcher,
        "iterate_payloads",
        lambda txn, rows, *rest: (
            payload_counts.append(len(rows)) or iterate_payloads(txn, rows, *rest)
        ),
    )
    peaks = []
    for index in indexes:
        backend = index.backend.rows  # without the audit, which allocates on another thread
        for i in (1, 2):  # the first loads the kernels
            del value_sizes[:], payload_counts[:]
            tracemalloc.start()
            with backend.open_reader() as reader:
                hits = reader.search(
                    [0, 0], spann.config.SearchOptions(10, filter=FILTERS[name](i))
                )
                page = reader.scroll(FILTERS[name](i + 2), 10, None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        peaks.append(peak)
        assert len(hits) == len(page.rows) == 10 and hits.cost.postings == 0
        assert sum(value_sizes) < 2 * 200_000 and sum(payload_counts) <= 2 * MATCH_COUNT
    assert peaks[1] < 1.5 * peaks[0]


def test_filter_of_distant_rows_reads_few_lists(build_index):
    vectors = np.random.default_rng(0).normal(size=(40_000, 2))
    ids = np.argsort(vectors[:, 0])[:600].tolist()
    with build_index(vectors) as index, spann.Index.open(index.path, io="direct") as reader:
        hits = reader.search([3, 0], filter={"has_id": ids})
        assert hits.ids == reader.search([3, 0], filter={"has_id": ids}, exact=True).ids
        assert hits.cost.postings < index.stats().lists / 10


def test_small_writes_rewrite_few_values_at_any_size(indexes, monkeypatch):
    sizes, write_value, totals = [], WriteTransaction.write_value, []

    def log_and_write(txn, key, value):
        sizes.append(len(value) * key.startswith(b"C"))
        write_value(txn, key, value)

    monkeypatch.setattr(WriteTransaction, "write_value", log_and_write)
    for index in indexes:
        sizes.clear()
        for step in range(40):
            index.update_payload(range(step * 20, step * 20 + 20), {"n": -step})
        totals.append(sum(sizes))
        assert index.count({"key": "n", "range": {"lt": 0}}) == 780
    assert 0 < totals[1] < 2 * totals[0]
