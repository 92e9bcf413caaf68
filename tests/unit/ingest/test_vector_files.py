"""Vector file formats and in-memory matrices."""

import os
import re

import h5py
import numpy as np
import pytest
from support.oracle import make_embeddings

import spann
from spann.ingest.vectors import VectorReader


def test_payloads_from_a_pipe_are_rejected(build_index, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(spann.InvalidInputError, match="not a pipe"):
        build_index(make_embeddings(2, 4), payloads=tmp_path / "pipe")


def write_vectors(path, rows):
    if path.suffix.lower().endswith("vecs"):
        header = np.array([rows.shape[1]], "<u4").tobytes()
        path.write_bytes(b"".join(header + row.tobytes() for row in rows))
    elif path.suffix == ".npy":
        np.save(path, rows)
    else:
        path.write_bytes(np.array(rows.shape, "<u4").tobytes() + rows.tobytes())
    return path


FORMATS = {
    "a.npy": "float16",
    "a.fbin": "float32",
    "a.f16bin": "float16",
    "a.u8bin": "uint8",
    "a.I8BIN": "int8",
    "a.fvecs": "float32",
    "a.bvecs": "uint8",
}


@pytest.mark.parametrize(("name", "dtype"), FORMATS.items())
def test_each_format_round_trips_and_rejects_truncation(tmp_path, name, dtype):
    rows = make_embeddings(50, 7, dtype=dtype)
    path = write_vectors(tmp_path / name, rows)
    reader = VectorReader(path)
    assert reader.dtype == dtype and np.array_equal(np.vstack(list(reader.read_chunks())), rows)
    content = path.read_bytes()
    for size in (len(content) - 1, 3, 0):
        (tmp_path / f"cut-{name}").write_bytes(content[:size])
        with pytest.raises(spann.InvalidInputError, match=re.escape(name)):
            VectorReader(tmp_path / f"cut-{name}")


def test_default_ids_continue_across_files(build_index, tmp_path):
    rows = make_embeddings(300, 7)
    index = build_index(
        [
            write_vectors(tmp_path / "a.fbin", rows[:100]),
            str(write_vectors(tmp_path / "b.npy", rows[100:])),
        ]
    )
    assert [hits.ids[0] for hits in index.search_batch(rows, 1)] == list(range(300))


def test_files_with_different_dimensions_are_rejected(build_index, tmp_path):
    files = [write_vectors(tmp_path / f"{dim}.npy", make_embeddings(5, dim)) for dim in (7, 8)]
    with pytest.raises(spann.InvalidInputError, match=r"8-dimension float32.*7-dimension"):
        build_index(files)


def test_vecs_row_with_a_different_dimension_is_reported(build_index, tmp_path):
    path = write_vectors(tmp_path / "a.fvecs", make_embeddings(5, 3))
    np.memmap(path, "<u4", "r+")[8] = 9
    with pytest.raises(spann.InvalidInputError, match=r"row 2 .* 9 dimensions, expected 3"):
        build_index(path)


def test_hdf5_supplies_metric_and_queries(build_index, tmp_path):
    rows = make_embeddings(200, 7)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["train"], file["test"], file.attrs["distance"] = rows, 3 * rows[:4], "angular"
    index = build_index(tmp_path / "a.hdf5", metric=None)
    assert index.stats().metric == "cosine"
    assert [hits.ids[0] for hits in index.search_batch(tmp_path / "a.hdf5")] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ("missing.npy", "no such file"),
        (__file__, r"ends in one of \.npy"),
        ([[1, 2], [3]], "equal length"),
        ([["a", "b"]], "real numbers"),
        (np.zeros((3, 2), complex), "real numbers"),
        (np.zeros(5), r"received shape \(5,\)"),
        (np.zeros((5, 0)), "1 to 16,384 dimensions"),
        (np.zeros((1, 16_385)), "received 16,385"),
    ],
)
def test_non_matrix_input_is_rejected(build_index, vectors, message):
    with pytest.raises(spann.InvalidInputError, match=message):
        build_index(vectors)


@pytest.mark.parametrize("header_count", [50, 1_000_000_000])
def test_cropped_big_ann_file_is_read(tmp_path, header_count):
    rows = make_embeddings(50, 7, dtype="uint8")
    path = tmp_path / "base.1B.u8bin.crop_nb_50"
    path.write_bytes(np.array([header_count, 7], "<u4").tobytes() + rows.tobytes())
    assert np.array_equal(VectorReader(path).read_all("uint8"), rows)
