"""CSV, JSON Lines and Parquet tables, and directories of text files."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.tables import read_table

import spann
from spann.ingest.entries import FileReader
from spann.ingest.text import use_encoding

PLAIN_CSV = """id,body,price,day,ok,code
007,"Café, 5"" wide",1234.5,2024-03-25,true,01
8,"#two
lines",,2024-01-02,false,12
sku-9,'quoted',7,,true,33
"""


EXPECTED_ROWS = [
    ("007", 'Café, 5" wide', {"price": 1234.5, "day": "2024-03-25", "ok": True, "code": "01"}),
    (8, "#two\nlines", {"price": None, "day": "2024-01-02", "ok": False, "code": "12"}),
    ("sku-9", "'quoted'", {"price": 7, "day": None, "ok": True, "code": "33"}),
]


SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace("Café;", "Café,")


CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "windows": PLAIN_CSV.replace("\n", "\r\n"),
    "old mac": PLAIN_CSV.replace("\n", "\r"),
    "backslash escapes": PLAIN_CSV.replace('5""', '5\\"'),
    "padded": PLAIN_CSV.replace(",", ", ").replace("Café,  ", "Café, "),
    "bars": SEMICOLON_CSV.replace(";", "|"),
    "byte order mark": PLAIN_CSV.encode("utf-8-sig"),
    "mixed line ends": PLAIN_CSV.replace("\n", "\r\n", 2),
    "utf-16 with tabs": SEMICOLON_CSV.replace(";", "\t").encode("utf-16"),
    "german": SEMICOLON_CSV.replace("1234.5", "1.234,5")
    .replace("2024-03-25", "25.03.2024")
    .replace("2024-01-02", "02.01.2024"),
    "american": PLAIN_CSV.replace("1234.5", '"1,234.5"')
    .replace("2024-03-25", "3/25/24")
    .replace("2024-01-02", "1/2/24"),
    "titled": "# Report\n\n" + PLAIN_CSV + ",,,,,\n\n",
    "padded title": "Report,,,,,\n,,,,,\n" + PLAIN_CSV,
    "separator line": "sep=,\n" + PLAIN_CSV,
    "letter case": PLAIN_CSV.replace("id,body", " ID ,Body").replace("true", "TRUE"),
    "missing": PLAIN_CSV.replace('lines",', 'lines",N/A'),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_the_same_rows(tmp_path, variant):
    assert read_table(tmp_path / "it's [1].CSV", CSV_VARIANTS[variant]) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,day\na,01/02/2024\n", "may be 2024-02-01 or 2024-01-02"),
        ('body,n\na,"1,234"\n', "may be 1234 or 1.234"),
        ("id,body\n1,a\n2,b,c\n", "row 3 .* more cells"),
        ("id,body\n" + "1,a\n" * 99 + "2,b,c,d,e\n", "row 101 .* more cells"),
        ("id,body\n1,a\n,b\n", "row 3 .* 'id' is empty"),
        ("id,text\n1,a\n", r"header with 'body', found \['id', 'text'\]"),
        ("body,a,A\n1,2,3\n", "two columns named"),
        ('id,body\n1,"open\n2,b\n', "row 2 .* never closes"),
        ("", "is empty"),
        ("body\ncafé\n".encode() + b"na\xefve", r"expected UTF-8 .*na\\xefve.* --encoding"),
        (bytes(range(256)) * 9, "expected UTF-8"),
    ],
    ids=range(11),
)
def test_ambiguous_or_malformed_csv_is_rejected(tmp_path, content, message):
    with pytest.raises(spann.InvalidInputError, match=message):
        read_table(tmp_path / "a.csv", content)


def test_cell_is_parsed_as_a_number_only_if_lossless(tmp_path):
    codes = [
        "12345678901234567890123",
        "+4930123",
        "1e5",
        "1.2.3",
        "1.2.24",
        "yes",
        "0x1F",
        "555 123 456",
        "None",
    ]
    names = [f"c{n}" for n in range(len(codes))]
    ((_, _, payload),) = read_table(
        tmp_path / "a.csv", f"body,{','.join(names)}\na,{','.join(codes)}"
    )
    assert list(payload.values()) == codes
    assert read_table(tmp_path / "a.csv", "body,v\na,1.10", text="body", as_text=["V"])[0][2] == {
        "v": "1.10"
    }
    late_text_csv = "body,n\n" + "a;b,1\n" * 30_000 + '"x,y",none of them\n'
    with pytest.raises(spann.InvalidInputError, match=r"row 30002 .* 'none of them'"):
        read_table(tmp_path / "a.csv", late_text_csv)
    assert read_table(tmp_path / "a.csv", text="body", as_text=["n"])[-2:] == [
        (29_999, "a;b", {"n": "1"}),
        (30_000, "x,y", {"n": "none of them"}),
    ]


def test_column_type_is_consistent_across_files_and_upserts(tmp_path):
    for name, row in {
        "a": "01234,25/03/2024,1",
        "b": "90210,01/02/2024,2",
        "c": "90210,,x",
    }.items():
        (tmp_path / f"{name}.csv").write_text(f"id,vector,zip,day,n\n{name},[1],{row}\n")
    with (tmp_path / "c.csv").open("a") as file:
        file.write("d,[1],1,,4\n")
    with spann.Index.build(
        tmp_path / "index", [tmp_path / "a.csv", tmp_path / "b.csv"], metric="l2"
    ) as index:
        with pytest.raises(spann.InvalidInputError, match=r"row 2 .* number in column 'n'.* 'x'"):
            index.upsert_files(tmp_path / "c.csv")
        (tmp_path / "c.csv").write_text((tmp_path / "c.csv").read_text().replace(",x", ",3"))
        index.upsert_files(tmp_path / "c.csv")
        assert [list(row.payload.values()) for row in index.get(list("bcd"))] == [
            ["90210", "2024-02-01", 2],
            ["90210", None, 3],
            ["1", None, 4],
        ]


def test_csv_column_limit_is_enforced(tmp_path):
    numbers = ",".join(map(str, range(4095)))
    assert read_table(tmp_path / "a.csv", f"body,{numbers}\na,{numbers}")[0][2]["4094"] == 4094
    with pytest.raises(spann.InvalidInputError, match="4,096 columns"):
        read_table(tmp_path / "a.csv", f"body,{numbers},more\na,{numbers},1")


def test_pandas_range_index_is_read_as_a_column(tmp_path):
    pandas_metadata = {
        "index_columns": [{"kind": "range", "name": "id", "start": 101, "stop": 105, "step": 2}]
    }
    table = pa.table({"body": ["a", "b"]}, metadata={"pandas": json.dumps(pandas_metadata)})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet") == [(101, "a", None), (103, "b", None)]


def test_non_tabular_file_is_rejected(plugin_encoder, tmp_path):
    (tmp_path / "a.xml").write_text("<body>a</body>")
    (tmp_path / "a.jsonl").write_text("")
    for name, text, message in (
        ("a.xml", "body", ".jsonl"),
        ("a.xml", None, ".jsonl"),
        ("a.jsonl", "body", "no records"),
    ):
        with pytest.raises(spann.InvalidInputError, match=message):
            spann.Index.build(
                tmp_path / "index", tmp_path / name, text=text, encoder=plugin_encoder
            )


def test_single_column_csv_needs_no_quoting(tmp_path):
    rows = read_table(tmp_path / "a.csv", 'body\nhello, world; bye\n"a, b"\n')
    assert rows == [(0, "hello, world; bye", None), (1, "a, b", None)]


def test_json_lines_and_parquet_match_csv(tmp_path):
    objects = [{"id": id_, "body": text, **payload} for id_, text, payload in EXPECTED_ROWS]
    assert (
        read_table(tmp_path / "a.jsonl", "\r\n\r\n".join(map(json.dumps, objects)).encode("utf-16"))
        == EXPECTED_ROWS
    )
    unusual_columns = {
        "id": ["7"],
        "body": [None],
        'we"ird': [{"a": [1]}],
        "nan": [float("nan")],
        "cost": [decimal.Decimal("1.25")],
        "day": [datetime.date(2024, 1, 2)],
    }
    parquet.write_table(pa.table(unusual_columns), tmp_path / "a*.parquet")
    parquet.write_table(pa.table(unusual_columns), tmp_path / "another.parquet")
    payload = {'we"ird': {"a": [1]}, "nan": None, "cost": 1.25, "day": "2024-01-02"}
    assert read_table(tmp_path / "a*.parquet") == [("7", "", payload)]


def test_index_builds_from_a_table_of_vectors(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    parquet.write_table(
        pa.table({"sku": range(100, 150), "e": list(vectors), "n": range(50)}),
        tmp_path / "a.parquet",
    )
    (tmp_path / "b.csv").write_text('sku,e\n007,"[9, 9, 9, 9]"\n')
    with spann.Index.build(
        tmp_path / "index", tmp_path / "a.parquet", metric="l2", id="sku", vector="e"
    ) as index:
        index.upsert_files(tmp_path / "b.csv", id="sku", vector="e")
        hits = index.search_batch([vectors[3], [9] * 4], 1)
        assert [(h.ids, h.scores, h.payloads) for h in hits] == [
            ([103], [0], [{"n": 3}]),
            (["007"], [0], [None]),
        ]


def test_text_directory_is_read_by_byte_order_mark_or_named_encoding(tmp_path):
    text = "Un café à Zürich, s'il vous plaît.\nMerci"
    for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252"):
        (tmp_path / f"{name}.TXT").write_text(text, name, newline="\r\n")
    with use_encoding("cp1252"):
        contents = [entry.content for entry in FileReader([tmp_path], [".txt"], is_text=True)]
    assert contents == [text] * 4
