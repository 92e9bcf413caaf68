"""The values that CSV cells become, in a build and in later upserts."""

import csv
import random

import pytest
from support.cli import run_cli
from support.tables import read_table

import spann


def read_column(tmp_path, cells, delimiter=",", **options):
    """Return the payload values of a column `n` that holds `cells`."""
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("body", "n"), *(("a", c) for c in cells)])
    return [payload["n"] for _, _, payload in read_table(path, text="body", **options)]


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["15", "1,200,000", "-3"], ",", [15, 1_200_000, -3]),
        (["15", "1.200.000", "2.500"], ";", [15, 1_200_000, 2500]),
        (["12.0", "", "7.0"], ",", [12, None, 7]),
        (["1.5", "inf", "-Infinity", "#NUM!", "1e-300"], ",", [1.5, None, None, None, 1e-300]),
        (["1.200", "15", "2.500"], ",", [1.2, 15, 2.5]),
        (["1.200", "0.125"], ";", [1.2, 0.125]),
        (["1.200", "2,5", "1,5E+03"], ";", [1200, 2.5, 1500.0]),
        (["1800000000000000001", " 2 "], ",", [1_800_000_000_000_000_001, 2]),
        (["90210", "10115", "01234"], ",", ["90210", "10115", "01234"]),
        (["1984", "Dune", "NA"], ",", ["1984", "Dune", "NA"]),
        (["2024-01-02", "2024-01-03", "soon"], ",", ["2024-01-02", "2024-01-03", "soon"]),
        (["25/03/24", "1/2/99 3:04 pm"], ",", ["2024-03-25", "1999-02-01T15:04:00"]),
        (["2024-01-02", "25.03.2024", "NaT"], ",", ["2024-01-02", "2024-03-25", None]),
        (["2024-03-25 9:05", "2024-3-5"], ",", ["2024-03-25T09:05:00", "2024-03-05"]),
        (["3/25/2024 1:05\u202fPM", "3/25/2024 1:05PM"], ",", ["2024-03-25T13:05:00"] * 2),
        (["2024年3月25日"], ",", ["2024-03-25"]),
        (["2024-03-25 10:00:00 UTC", "25/03/2024"], ",", ["2024-03-25 10:00:00 UTC", "2024-03-25"]),
        (["18446744073709551615", "7"], ",", [2**64 - 1, 7]),
        (["89014103211118510720", "7"], ",", ["89014103211118510720", "7"]),
        (["192.168.100.200", "172.116.100.1"], ",", ["192.168.100.200", "172.116.100.1"]),
        (["192.168.100.200"], ";", ["192.168.100.200"]),
        (["1.200.000.000", "1.200.300.100"], ";", [1_200_000_000, 1_200_300_100]),
        (["20-00-00", "12-11-10"], ",", ["20-00-00", "12-11-10"]),
    ],
)
def test_column_is_converted(tmp_path, cells, delimiter, expected):
    assert repr(read_column(tmp_path, cells, delimiter)) == repr(expected)


@pytest.mark.parametrize(
    ("cells", "delimiter", "message", "format_name", "expected"),
    [
        (["1.200", "15", "2.500"], ";", "may be 1.2 or 1200", "decimal-comma", [1200, 15, 2500]),
        (["1.200"], "\t", "may be 1.2 or 1200", "decimal-point", [1.2]),
        (["1.200", "1,200"], ",", "may be 1200 or 1.2", "decimal-point", [1.2, 1200]),
        (["1,200"], ",", "may be 1200 or 1.2", "decimal-point", [1200]),
        (["01/02/2024"], ",", "may be 2024-02-01 or", "month-first", ["2024-01-02"]),
        (["25/03/55"], ",", "century is ambiguous", "day-first:1930", ["1955-03-25"]),
        (["25-Mar-30"], ",", "century is ambiguous", "day-first:1930", ["1930-03-25"]),
        (["1", "2", "+3"], ",", r"received '\+3'", "decimal-point", [1, 2, 3]),
        (
            ["25.03.24", "01.04.24"],
            ";",
            "date or a code",
            "day-first",
            ["2024-03-25", "2024-04-01"],
        ),
        (["03-25-24"], ",", "date or a code", "month-first", ["2024-03-25"]),
    ],
)
def test_ambiguous_column_names_the_option_that_settles_it(
    tmp_path, cells, delimiter, message, format_name, expected
):
    with pytest.raises(spann.InvalidInputError, match=message) as error:
        read_column(tmp_path, cells, delimiter)
    assert "column 'n'" in str(error.value) and f"'n={format_name}'" in str(error.value)
    assert read_column(tmp_path, cells, delimiter, column_formats={"N": format_name}) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["10", "12.5", "about 12"],
        ["10", "about 12"],
        ["1.5", "2.25", "2,5"],
        ["true", "false", "maybe"],
        ["25/03/2024", "26/03/2024", "soon"],
    ],
)
def test_odd_cell_in_a_typed_column_is_named(tmp_path, cells):
    message = f"row {len(cells) + 1} .* column 'n'.* '{cells[-1]}'.* --as-text 'n'"
    with pytest.raises(spann.InvalidInputError, match=message):
        read_column(tmp_path, cells)
    assert read_column(tmp_path, cells, as_text=["n"]) == cells


@pytest.mark.parametrize(
    ("common", "last", "expected"),
    [
        ("7", "1,200,000", 1_200_000),
        ("7", "007", "007"),
        ("0.5", "1,200", 1200),
        ("2024-01-02", "03/25/2024", "2024-03-25"),
    ],
)
def test_cell_after_the_sample_decides_the_format(tmp_path, common, last, expected):
    assert read_column(tmp_path, [common] * 500 + [last])[-1] == expected


def test_decimal_comma_in_another_column_makes_a_point_ambiguous(tmp_path):
    with pytest.raises(spann.InvalidInputError, match=r"'1\.200' in column 'count'"):
        read_table(tmp_path / "a.csv", 'body,price,count\na,"2,5",1.200\n')


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"m": "day-first"}, "no CSV file has a column 'm'"),
        ({"n": "german"}, "received 'german'"),
        ({"n": "day-first"}, "row 2 .* day-first in column 'n', received '1'"),
    ],
)
def test_invalid_column_format_is_rejected(tmp_path, formats, message):
    with pytest.raises(ValueError, match=message):
        read_column(tmp_path, ["1"], column_formats=formats)


def test_whitespace_is_kept_in_quoted_cells_and_text_columns(tmp_path):
    content = 'body,code,color\n"    return x\n","  a\r\nb ", red \n    pass, c ," red "\n'
    assert read_table(tmp_path / "a.csv", content, text="body", as_text=["code"]) == [
        (0, "    return x\n", {"code": "  a\r\nb ", "color": "red"}),
        (1, "    pass", {"code": " c ", "color": " red "}),
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("options", [{}, {"doublequote": False, "escapechar": "\\"}])
def test_random_text_round_trips(tmp_path, delimiter, options):
    rng = random.Random(0)
    rows = [["x" + "".join(rng.choices('ab ,;\t\n"\\', k=9)) for _ in "ab"] for _ in range(300)]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL, **options)
        writer.writerows([("body", "note"), *rows])
    assert [[text, payload["note"]] for _, text, payload in read_table(path)] == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,body\n1,"say \\"hi\\", C:\\new"\n', ['say "hi", C:\\new']),
        ('id,body\n1,"C:\\new\\"\n2,"b"\n', ["C:\\new\\", "b"]),
        ('id\tbody\n1\t"Hi" she said\n2\t5" wide\n', ['"Hi" she said', '5" wide']),
        ('id\tbody\n1\t"open\n2\tb\n3\tclose"\n', ['"open', "b", 'close"']),
        ('id,body\n1, "a, b"\n', ["a, b"]),
    ],
)
def test_quoting_style_is_chosen_by_the_whole_file(tmp_path, content, expected):
    assert [text for _, text, _ in read_table(tmp_path / "a.csv", content)] == expected


@pytest.mark.parametrize(
    ("cells", "as_text", "expected"),
    [
        (["1.0", "20.00", "3", "sku"], [], [1, 20, 3, "sku"]),
        (["1.0", "1.1", "2"], [], ["1.0", "1.1", 2]),
        (["1.0", "7"], ["id"], ["1.0", "7"]),
        (["1.000", "007"], [], ["1.000", "007"]),
    ],
)
def test_float_ids_are_integers(tmp_path, cells, as_text, expected):
    content = "id,body\n" + "".join(f"{cell},a\n" for cell in cells)
    rows = read_table(tmp_path / "a.csv", content, text="body", as_text=as_text)
    assert repr([id_ for id_, _, _ in rows]) == repr(expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,vector\n", "a.csv holds no records"),
        ("a.jsonl", "", "a.jsonl holds no records"),
        ("a.json", "[]", "a.json holds no records"),
        ("a.csv", "id,vector,n\n1,[1],2\nTotal,,2\n", "row 3 .* totals row .* column 'id'"),
        ("a.csv", "id,vector,n\n1,[1],2\n2,[1],2\nSuma,,4\n", "row 4 .* totals row"),
        ("a.csv", "id,vector,n\n1,[1],2\n2,,2\n", "row 3 .* column 'vector' is empty"),
        ("a.csv", "id,vector\n1,1 2\n", "row 2 .* column 'vector': expected a JSON list"),
        ("a.csv", "id,vector\n1.23457E+15,[1]\n", "row 2 .* may have lost digits"),
        ("a.csv", "id,vector\n9007199254740992.0,[1]\n", "row 2 .* may have lost digits"),
        ("a.jsonl", '{"vector": [1, NaN]}', "line 1 .* column 'vector': .* position 1"),
    ],
)
def test_table_without_vectors_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(spann.InvalidInputError, match=message):
        spann.Index.build(tmp_path / "index", tmp_path / name, metric="l2")


@pytest.mark.parametrize("footer", ["Total,3", "```"])
def test_footer_is_not_a_document(tmp_path, footer):
    with pytest.raises(spann.InvalidInputError, match=r"row 4 .* totals row or a footer"):
        read_table(tmp_path / "a.csv", f"body,n\npen,1\ncup,2\n{footer}\n")


@pytest.mark.parametrize("unit", ["x" * 64, "x" * 63 + "\n"], ids=["one line", "many lines"])
def test_oversized_row_is_rejected_before_the_rest_is_read(tmp_path, unit):
    (path := tmp_path / "a.csv").write_bytes(
        f'body,n\n"{unit * (65 << 14)}",1\n'.encode() + b"\xff"
    )
    with pytest.raises(spann.InvalidInputError, match=r"row 2 .* longer than 64 MiB"):
        read_table(path)


@pytest.mark.parametrize("shards", [1, 2])
def test_upsert_reads_columns_as_the_build_did(tmp_path, shards):
    header, index_path = "id;vector;price;day;version;count\n", tmp_path / "index"
    rows = "".join(f"{n};[{n}];1.234,50;03/25/55;1.10;{n}\n" for n in range(400))
    (tmp_path / "a.csv").write_text(header + rows)
    options = "--metric=l2", "--as-text=version", "--column-format=day=month-first:1900"
    run_cli("build", index_path, tmp_path / "a.csv", f"--shards={shards}", *options)
    (path := tmp_path / "b.csv").write_text(header + "1.0;[1];1.500;01/02/05;1.20;2.000\n")
    assert "'count=decimal-comma'" in run_cli("upsert", index_path, path, exit_code=1).output
    run_cli("upsert", index_path, path, "--column-format=count=decimal-comma")
    path.write_text("id,vector,price,count\n2,[2],1.500,3.000\n")
    with spann.Index.open(index_path, writable=True) as index:
        index.upsert_files(path)
        assert len(index) == 400 and index.metadata() == {}
        assert [row.payload for row in index.get([1, 2])] == [
            {"price": 1500, "day": "1905-01-02", "version": "1.20", "count": 2000},
            {"price": 1500, "count": 3000},
        ]


def test_upsert_follows_the_types_of_an_index_built_without_csv(tmp_path):
    payloads = [{"zip": "01234", "n": 1, "size": "N/A"}]
    with spann.Index.build(tmp_path / "index", [[0]], ["1.1"], payloads, "l2") as index:
        (path := tmp_path / "a.csv").write_text("id,vector,zip,n,size\n2.0,[1],90210,x,5\n")
        index.upsert_files(path, as_text=["n"])
        assert index.get(["2.0"])[0].payload == {"zip": "90210", "n": "x", "size": 5}


def test_misspelled_as_text_column_is_rejected(tmp_path):
    with pytest.raises(spann.InvalidInputError, match="as_text: no CSV file has a column 'm'"):
        read_column(tmp_path, ["1.10"], as_text=["m"])


def test_unnamed_column_can_supply_the_ids(tmp_path):
    rows = read_table(tmp_path / "a.csv", ",body\nsku,a\n", text="body", id="column1")
    assert rows == [("sku", "a", None)]


def test_column_option_on_another_file_type_names_the_file(tmp_path):
    message = r"vector: expected a table \(\.csv, .* received .*a\.csv\.gz"
    with pytest.raises(spann.InvalidInputError, match=message):
        spann.Index.build(tmp_path / "index", tmp_path / "a.csv.gz", vector="v", metric="l2")


def test_range_matches_a_timestamp_with_a_space_before_its_zone(tmp_path):
    cells = ["2024-03-25 02:00:00.000 +02:00", "2024-03-24 17:00:00.000 -0700", "2024-03-25 0:00"]
    rows = (f"[{n}],{cell}\n" for n, cell in enumerate(cells))
    (path := tmp_path / "a.csv").write_text("vector,time\n" + "".join(rows))
    with spann.Index.build(tmp_path / "index", path, metric="l2") as index:
        assert (
            index.count({"key": "time", "range": {"gte": "2024-03-25", "lte": "2024-03-25"}}) == 3
        )


@pytest.mark.parametrize(
    ("ids", "expected_id"),
    [(["7", "120"], "120"), ([f"{n:03}" for n in range(121)], "120"), (["7", 120], 120)],
)
def test_upserted_id_has_the_type_of_the_stored_ids(tmp_path, ids, expected_id):
    (path := tmp_path / "a.csv").write_text("id,vector,n\n120,[1],5\n")
    vectors = [[float(n)] for n in range(len(ids))]
    with spann.Index.build(tmp_path / "index", vectors, ids, metric="l2") as index:
        index.upsert_files(path)
        assert len(index) == len(ids) and index.get([expected_id])[0].payload == {"n": 5}
