"""Finding and loading models and encoder plugins."""

import json
import shutil

import numpy as np
import pytest
from support.cli import run_cli
from support.plugin import embed_text

import spann
from spann.encoders import load


def test_moved_model_is_located_and_changed_model_is_rejected(tiny_models, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_models.make_model("bert"), tmp_path / "model")
    spann.Index.build(tmp_path / "index", documents=["w1", "w2"], encoder=model).close()

    def reload_and_search():
        spann.encoders.registry._loaded.clear()
        with spann.Index.open(tmp_path / "index") as index:
            assert index.get([0])[0].payload == {"text": "w1"}  # get() loads no model.
            return index.search("w2", 1).ids

    model = shutil.move(model, tmp_path / "elsewhere" / "model")
    with pytest.raises(spann.InvalidInputError, match="SPANN_MODELS"):
        reload_and_search()
    monkeypatch.setenv("SPANN_MODELS", str(model.parent))
    assert reload_and_search() == [1]
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "layer_norm_eps": 0.1}))
    with pytest.raises(spann.InvalidInputError, match="has changed"):
        reload_and_search()


def test_pickled_weights_are_rejected(tiny_models, tmp_path):
    model = shutil.copytree(tiny_models.make_model("bert"), tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(spann.UnsupportedError, match="pickled"):
        load(model)


def test_unsupported_architecture_is_reported_by_its_setting(tiny_models, tmp_path):
    model = shutil.copytree(tiny_models.make_model("bert"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "hidden_act": "relu"}))
    with pytest.raises(spann.UnsupportedError, match=r"no ONNX file.* hidden_act='relu'"):
        load(model)


def test_plugin_encoder_is_listed_and_embeds(plugin_encoder, tmp_path):
    assert "words          A sum of random" in run_cli("encoders").stdout
    (tmp_path / "in.csv").write_text("id,body\n007,red fox\n8,blue\n")
    for output_name in ("out.npy", "out.jsonl"):
        options = "--text", "body", "--encoder", plugin_encoder
        run_cli("embed", tmp_path / output_name, tmp_path / "in.csv", *options)
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npy"), [embed_text("red fox"), embed_text("blue")]
    )
    with spann.Index.build(tmp_path / "index", tmp_path / "out.jsonl", metric="cosine") as index:
        assert index.search(embed_text("fox"), 1).ids == ["007"]
