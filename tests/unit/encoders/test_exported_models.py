"""The choice of output and pooling for a model that runs from its ONNX file."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.tiny_models import update_json

import spann
from spann.encoders import load, registry
from spann.encoders.hub import ModelFiles
from spann.encoders.protocol import EncoderIdentity

TABLE = np.random.default_rng(0).normal(size=(210, 6)).astype(np.float32)
TEXTS, TOKEN_IDS = ["w1 w2", "w3 w4 w5"], [[2, 6, 7, 3], [2, 8, 9, 10, 3]]


@pytest.fixture
def export_model(tiny_models, tmp_path):
    """Return a function that saves a graph with the given outputs, and returns its directory.

    It takes no attention mask. `tokens` has a row of TABLE for each token, `pooled` their sum.
    """

    def export_model(**sources):
        shutil.copy(tiny_models.make_model("bert") / "tokenizer.json", directory / "tokenizer.json")
        nodes = [
            helper.make_node("Gather", ["table", "input_ids"], ["tokens"]),
            helper.make_node("ReduceSum", ["tokens", "axes"], ["pooled"], keepdims=0),
            *(helper.make_node("Identity", [source], [name]) for name, source in sources.items()),
        ]
        graph = helper.make_graph(
            nodes,
            "model",
            [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in sources],
            [
                numpy_helper.from_array(TABLE, "table"),
                numpy_helper.from_array(np.array([1]), "axes"),
            ],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, directory / "model.onnx")
        return directory

    (directory := tmp_path / "model").mkdir()
    return export_model


def assert_pools_tokens(encoder, pool):
    expected = [pool(TABLE[ids]) for ids in TOKEN_IDS]
    np.testing.assert_allclose(encoder.encode_documents(TEXTS), expected, atol=1e-5)


def test_sentence_embedding_output_is_used_and_recorded(export_model, tmp_path):
    directory = export_model(token_embeddings="tokens", sentence_embedding="pooled")
    update_json(directory / "config_sentence_transformers.json", truncate_dim=4)
    spann.Index.create(tmp_path / "index", encoder=directory).close()
    registry._loaded.clear()
    with spann.Index.open(tmp_path / "index") as index:
        assert index.recipe.encoder.settings["pooling"] == "sentence_embedding"
        assert_pools_tokens(index.recipe.load_encoder(), lambda states: states.sum(0)[:4])


def test_export_without_modules_json_needs_pooling(export_model):
    directory = export_model(pooler_output="pooled", last_hidden_state="tokens")
    with pytest.raises(spann.InvalidInputError, match=r"pooling: .* cls, .*pooler_output"):
        load(directory)
    with pytest.raises(spann.InvalidInputError, match="received 'median'"):
        load(directory, pooling="median")
    with pytest.raises(spann.UnsupportedError, match="expected 2 axes"):
        load(directory, pooling="last_hidden_state")
    assert_pools_tokens(load(directory, pooling="cls"), lambda states: states[0])
    assert_pools_tokens(load(directory, pooling="pooler_output"), lambda states: states.sum(0))


def test_index_without_recorded_pooling_keeps_the_mean(export_model):
    directory = str(export_model(token_embeddings="tokens", sentence_embedding="pooled"))
    settings = {"window": 512, "query_prefix": "", "document_prefix": "", "quantize": False}
    revision = ModelFiles(directory, None).revision
    identity = EncoderIdentity(name="text", model=directory, revision=revision, settings=settings)
    assert_pools_tokens(registry.load_identity(identity), lambda states: states.mean(0))
