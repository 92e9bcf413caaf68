"""The values that Parquet, JSON and in-memory payloads become."""

import datetime
import json
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.cli import run_cli
from support.tables import read_table

import spann
from spann.ingest.records import check_ids, encode_json
from spann.ingest.sources import read_ids

NAN = float("nan")


def read_parquet(tmp_path, columns, pandas_metadata=None):
    metadata = pandas_metadata and {"pandas": json.dumps(pandas_metadata)}
    parquet.write_table(pa.table(columns, metadata=metadata), tmp_path / "a.parquet")
    return read_table(tmp_path / "a.parquet")


def test_partition_columns_are_in_the_payload(tmp_path):
    columns = {"tenant": ["a b/c", "007", None], "year": [2024, 2023, 2023]}
    table = pa.table({"id": [0, 1, 2], "vector": [[0.0], [1.0], [2.0]], **columns})
    parquet.write_to_dataset(table, dataset := tmp_path / "data", partition_cols=list(columns))
    (dataset / "_SUCCESS").touch()
    run_cli("build", tmp_path / "index", dataset, "--metric=l2")
    more = pa.table({"id": [3], "vector": [[3.0]], "tenant": ["8"], "year": [2025]})
    parquet.write_to_dataset(more, tmp_path / "more", partition_cols=list(columns))
    with spann.Index.open(tmp_path / "index", writable=True) as index:
        index.upsert_files(list((tmp_path / "more").rglob("*.parquet")))
        expected = pa.concat_tables([table, more]).select(columns).to_pylist()
        assert [row.payload for row in index.get(range(4))] == expected


def test_partition_column_of_pandas_strings_stays_text(tmp_path):
    metadata = {"pandas": json.dumps({"columns": [{"name": "tenant", "numpy_type": "str"}]})}
    table = pa.table({"body": ["a"], "tenant": ["7"]}, metadata=metadata)
    parquet.write_to_dataset(table, tmp_path, partition_cols=["tenant"])
    assert read_table(tmp_path) == [(0, "a", {"tenant": "7"})]
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(spann.InvalidInputError, match="deleted or uncommitted rows"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"__index_level_0__": ["sku"]}, ("sku", "a", None)),
        ({"__index_level_0__": ["sku"], "id": [7]}, (7, "a", {"index": "sku"})),
        ({"__index_level_0__": [5]}, (0, "a", {"index": 5})),
        ({"__index_level_0__": [5], "id": [7]}, (7, "a", None)),
        ({"id": [Decimal("7.00")]}, (7, "a", None)),
        ({"id": [7.0]}, (7, "a", None)),
    ],
)
def test_parquet_ids_and_unnamed_pandas_index(tmp_path, columns, expected):
    assert repr(read_parquet(tmp_path, {"body": ["a"], **columns})) == repr([expected])


def test_parquet_floats_keep_their_decimal_value_and_nan_is_null(tmp_path):
    struct = pa.struct([("FLOAT", pa.float32()), ("a FLOAT,", pa.float64()), ("c", pa.float64())])
    nested = {"FLOAT": 19.99, "a FLOAT,": float(np.float32(0.1)), "c": NAN}
    columns = {
        "body": [NAN],
        "price": pa.array([19.99], pa.float32()),
        "nested": pa.array([nested], struct),
        "half": np.array([0.1], np.float16),
        "list": pa.array([[19.99, NAN, -np.inf]], pa.list_(pa.float32())),
        "map": pa.array([[("NaN", 19.99)]], pa.map_(pa.string(), pa.float32())),
    }
    expected = {"price": 19.99, "nested": nested | {"c": None}, "half": 0.1}
    expected |= {"list": [19.99, None, None], "map": {"NaN": 19.99}}
    assert read_parquet(tmp_path, columns) == [(0, "", expected)]


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8"])
def test_parquet_vectors_keep_their_dtype(tmp_path, dtype):
    vectors = np.random.default_rng(0).uniform(0, 100, (20, 4)).astype(dtype)
    prices = np.full(20, 19.99, np.float32)
    table = pa.table({"tags": [["a"]] * 20, "vector": list(vectors), "price": prices})
    parquet.write_table(table, tmp_path / "a.parquet")
    with spann.Index.build(tmp_path / "index", tmp_path / "a.parquet", metric="l2") as index:
        assert index.dtype == dtype
        assert np.array_equal([row.vector for row in index.get(range(20))], vectors)
        assert index.count({"key": "price", "range": {"gte": 19.99, "lte": 19.99}}) == 20


def test_parquet_timestamps_match_a_date_filter(tmp_path):
    times = pa.array([datetime.datetime(2024, 1, 2, hour) for hour in (3, 5)])
    table = pa.table({"vector": [[0], [1]], "time": times.cast(pa.timestamp("us", "UTC"))})
    parquet.write_table(table, tmp_path / "a.parquet")
    with spann.Index.build(tmp_path / "index", tmp_path / "a.parquet", metric="l2") as index:
        assert index.count({"key": "time", "range": {"gt": "2024-01-02T04:00:00Z"}}) == 1


def test_json_lines_from_pandas(tmp_path):
    content = '{"id": 1.0, "body": NaN, "a": [NaN, {"b": -Infinity}], "c": "NaN"}'
    expected = [(1, "", {"a": [None, {"b": None}], "c": "NaN"})]
    assert repr(read_table(tmp_path / "a.jsonl", content)) == repr(expected)
    (tmp_path / "ids.json").write_text('[1.0, "1.0"]')
    np.save(tmp_path / "ids.npy", [1.0, 2.0])
    assert [read_ids(tmp_path / name) for name in ("ids.json", "ids.npy")] == [[1, "1.0"], [1, 2]]


def test_numpy_and_pandas_scalars_in_memory():
    class NaTType(datetime.datetime):
        """Like pandas' class of this name, it is a datetime."""

    values = [NaTType(1, 1, 1), np.float32(19.99), np.array([0.1], np.float16)]
    assert encode_json(values) == "[null,19.99,[0.1]]"
    assert check_ids([Decimal(7)]) == [7]
    with pytest.raises(spann.InvalidInputError, match="expected an id"):
        check_ids([Decimal("7.5")])


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_read_across_buffer_boundaries(tmp_path, indent):
    rng = random.Random(0)
    sizes = [200_000, *(rng.randrange(100) for _ in range(3000))]
    rows = [{"id": n, "body": '],"é' * size} for n, size in enumerate(sizes)]
    content = json.dumps(rows, indent=indent)
    assert read_table(tmp_path / "a.json", content) == [(*row.values(), None) for row in rows]
    (tmp_path / "ids.json").write_text(json.dumps(list(range(50_000)), indent=indent))
    assert read_ids(tmp_path / "ids.json") == list(range(50_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"body": "a"}, {"body": "b"', "item 2 of"),
        ('[{"body": "a"}', "item 1 of .*: expected ','"),
        ('[{"body": "a"},]', "item 2 of"),
        ('[{"body": "a"}]\n[{"body": "b"}]', "nothing after its array"),
        ('{\n"rows": []\n}', "line 1 .* one array"),
    ],
)
def test_malformed_json_array_is_rejected(tmp_path, content, message):
    with pytest.raises(spann.InvalidInputError, match=message):
        read_table(tmp_path / "a.json", content)


def make_range_metadata(name, values):
    index = {"kind": "range", "start": values.start, "stop": values.stop, "step": values.step}
    return {"index_columns": [index | {"name": name}]}


@pytest.mark.parametrize("name", ["id", "sku"])
def test_named_range_index_of_a_partition_is_rejected(tmp_path, name):
    """Each partition's metadata has the whole range, which would repeat its first values."""
    metadata = {"pandas": json.dumps(make_range_metadata(name, range(1, 5)))}
    table = pa.table({"body": list("abcd"), "tenant": list("yxyx")}, metadata=metadata)
    parquet.write_to_dataset(table, tmp_path, partition_cols=["tenant"])
    with pytest.raises(spann.InvalidInputError, match=f"2 of the 4 rows .* index '{name}'"):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (range(10, 14, 2), [{"index": 10}, {"index": 12}]),
        (range(2), [None, None]),
        (range(10, 14), [None, None]),  # the rows are a part of the frame
    ],
)
def test_unnamed_range_index_is_kept_unless_it_is_the_row_number(tmp_path, values, expected):
    rows = read_parquet(tmp_path, {"body": ["a", "b"]}, make_range_metadata(None, values))
    assert rows == [(0, "a", expected[0]), (1, "b", expected[1])]
    if len(values) == 2:
        rows = read_table(tmp_path / "a.parquet", text="body", id="index")
        assert rows == [(values[0], "a", None), (values[1], "b", None)]


def test_whole_decimal_is_an_exact_integer(tmp_path):
    numbers = [Decimal(1_800_000_000_000_000_001), Decimal(20), Decimal("19.99"), None]
    columns = {"body": list("abcd"), "n": pa.array(numbers, pa.decimal128(38, 10))}
    values = [payload["n"] for _, _, payload in read_parquet(tmp_path, columns)]
    assert repr(values) == "[1800000000000000001, 20, 19.99, None]"


def test_numpy_dates_become_iso_strings():
    times = np.array(["2024-03-25T10:00:00.000000001", "NaT"], "M8[ns]")
    expected = ["2024-03-25", ["2024-03-25T10:00:00.000000001", None], None]
    assert json.loads(encode_json([np.datetime64("2024-03-25"), times, times[1]])) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [([NAN], "use None"), (Decimal(1), "Decimal is not a JSON value"), ("\ud83d", "surrogates")],
)
def test_invalid_payload_value_is_reported_with_its_key(tmp_path, value, message):
    with pytest.raises(spann.InvalidInputError, match=f"key 'price': .*{message}"):
        spann.Index.build(tmp_path / "index", [[1.0]], [7], [{"a": 1, "price": value}], "l2")


def test_column_of_arrays_is_a_matrix(tmp_path):
    vectors = np.arange(6, dtype=np.float16).reshape(3, 2)
    column = np.fromiter(vectors, object)  # as pandas reads a Parquet column of lists
    with spann.Index.build(tmp_path / "index", column, metric="l2") as index:
        assert index.dtype == "float16"
        assert [hits.ids for hits in index.search_batch(column, k=1)] == [[0], [1], [2]]


@pytest.mark.parametrize("columns", [{"a": [1], "A": [2]}, {"struct": [{"a": 1, "A": 2}]}])
def test_parquet_names_that_differ_only_in_case_are_rejected(tmp_path, columns):
    with pytest.raises(spann.InvalidInputError, match="two columns named 'A'"):
        read_parquet(tmp_path, {"body": ["a"], **columns})
