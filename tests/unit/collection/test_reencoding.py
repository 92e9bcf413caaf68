"""Building from an index with another encoder."""

from uuid import UUID

import numpy as np
import pytest
from support.cli import run_cli
from support.images import make_image
from support.plugin import embed_text

import spann
import spann.factory


@pytest.mark.parametrize("target_name", ["new", "old"])
def test_other_encoder_keeps_records_and_payload_indexes(plugin_encoder, tmp_path, target_name):
    long_text, old_path = " ".join(f"w{n}" for n in range(30)), tmp_path / "old"
    records = {7: {"text": "red fox", "n": 1}, UUID(int=1): {"text": long_text, "n": 2}}
    with spann.Index.create(old_path, encoder=plugin_encoder, metadata={"owner": "a"}) as index:
        index.upsert(list(records), ["red fox", long_text], list(records.values()))
        index.create_payload_index("n")
        index.create_payload_index("text", text=True)
        payload_indexes = set(index.schema.payload_indexes)
    assert "no payload indexes (n, text)" in run_cli("export", old_path).stderr
    options = "--encoder", plugin_encoder, '--encoder-settings={"dim": 8}', "--overwrite"
    run_cli("build", tmp_path / target_name, old_path, *options)
    with spann.Index.open(tmp_path / target_name) as index:
        assert {row.id: row.payload for row in index.export()} == records
        assert set(index.schema.payload_indexes) == payload_indexes
        assert index.metadata()["owner"] == "a"
        np.testing.assert_allclose(index.get([7])[0].vector, embed_text("red fox", 8), rtol=1e-6)


def test_sharded_vector_index_is_encoded_from_a_payload_key(plugin_encoder, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(400, 4))
    payloads = [{"body": f"w{n}", "n": n} for n in range(400)]
    with spann.Index.build(tmp_path / "old", vectors, None, payloads, "l2", shards=2) as index:
        index.create_payload_index("n")
    arguments = tmp_path / "new", tmp_path / "old"
    with pytest.raises(spann.InvalidInputError, match="payload key 'text', found the keys"):
        spann.Index.build(*arguments, encoder=plugin_encoder)
    with spann.Index.build(*arguments, encoder=plugin_encoder, text="body", shards=2) as index:
        assert len(index) == 400 and "n" in index.stats().payload_indexes
        assert index.search("w5", 1, exact=True).payloads == [payloads[5]]


def test_files_are_read_again_from_the_working_directory(tiny_models, tmp_path, monkeypatch):
    (directory := tmp_path / "photos").mkdir()
    for number in range(2):
        make_image(number).save(directory / f"{number}.png")
    model = tiny_models.make_model("vit")
    spann.Index.build(tmp_path / "old", directory, encoder=model).close()
    monkeypatch.chdir(directory)
    with spann.Index.build(tmp_path / "new", tmp_path / "old", encoder=model) as index:
        assert index.search(make_image(1), 1).ids == ["1.png"]


@pytest.mark.parametrize("is_encoded_again", [False, True])
def test_write_before_an_overwriting_build_is_not_lost(
    plugin_encoder, tmp_path, monkeypatch, is_encoded_again
):
    path, build_index = tmp_path / "index", spann.factory.build_index
    spann.Index.build(path, documents=["red fox"], encoder=plugin_encoder).close()

    def upsert_and_build(*arguments):
        with spann.Index.open(path, writable=True) as index:
            index.upsert(["late"], ["blue"])
        build_index(*arguments)

    monkeypatch.setattr(spann.factory, "build_index", upsert_and_build)
    encoder = plugin_encoder if is_encoded_again else None
    with pytest.raises(spann.IndexLockedError, match="changed after the build read it"):
        spann.Index.build(path, path, encoder=encoder, overwrite=True)
    with spann.Index.open(path) as index:
        assert len(index) == 2
