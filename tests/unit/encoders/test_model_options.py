"""Every option in a text model's files is applied as in sentence-transformers, or is rejected."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.tiny_models import update_json
from tokenizers import ByteLevelBPETokenizer, processors

import spann
from spann.collection.recipe import is_same_model
from spann.encoders import load, registry
from spann.encoders.hub import ModelFiles
from spann.encoders.pooling import POOLING_MODES
from spann.encoders.protocol import EncoderIdentity
from spann.encoders.training.transformer import load_base_model

TEXTS = ["", "w1", " W2 x\N{COMBINING ACUTE ACCENT} 漢字 w3 \n", "w4 [MASK] w5 . w6 w7 w8 w9"]
MODEL_CONFIG, TRANSFORMER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture
def save_model(tiny_models, tmp_path):
    """Return a function that saves a transformer, `pooling` and `layers`, and returns the path."""

    def save_model(*layers, pooling=None, **options):
        transformer = modules.Transformer(str(tiny_models.make_model("bert")))
        all_modules = [transformer, pooling or modules.Pooling(32), *layers]
        model = SentenceTransformer(modules=all_modules, device="cpu", **options)
        with torch.no_grad():
            for parameter in torch.nn.ModuleList(layers).parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    return save_model


def assert_matches_reference(directory):
    reference, encoder = SentenceTransformer(str(directory), device="cpu"), load(directory)
    for actual, expected in (
        (encoder.encode_documents(TEXTS), reference.encode_document(TEXTS)),
        (encoder.encode_queries(TEXTS), reference.encode_query(TEXTS)),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert encoder.dim == expected.shape[1]
    registry._loaded.clear()
    reloaded = type(encoder)(encoder.model, encoder.revision, **encoder.settings)
    np.testing.assert_array_equal(reloaded.encode_queries(TEXTS), actual)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_modes_match_reference(save_model, include_prompt):
    assert {*POOLING_MODES} == {*modules.Pooling.POOLING_MODES}
    pooling = modules.Pooling(32, POOLING_MODES[::-1], include_prompt)
    directory = save_model(pooling=pooling, prompts={"query": "query : w1 "})
    update_json(directory / "tokenizer_config.json", sep_token="[SEP]")
    assert_matches_reference(directory)


def test_pooling_flags_are_concatenated_in_reference_order(save_model):
    directory = save_model()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (directory / "1_Pooling/config.json").write_text(
        json.dumps(flags | {"word_embedding_dimension": 32})
    )
    assert_matches_reference(directory)


def test_output_layers_and_truncate_dim_match_reference(save_model):
    activations = torch.nn.ReLU(), torch.nn.GELU(), torch.nn.SiLU(), torch.nn.Sigmoid(), None
    directory = save_model(
        modules.Dense(32, 24, use_residual=True),
        modules.Dropout(),
        *(modules.Dense(24, 24, False, function, use_residual=True) for function in activations),
        modules.LayerNorm(24),
        modules.Normalize(),
        truncate_dim=10,
    )
    assert_matches_reference(directory)
    assert load(directory).settings["features"] == ["truncate_dim", "use_residual"]


def test_default_prompt_applies_without_task_prompts(save_model):
    directory = save_model(prompts={"topic": "w9 : "}, default_prompt_name="topic")
    encoder, expected = load(directory), SentenceTransformer(str(directory)).encode(TEXTS)
    np.testing.assert_allclose(encoder.encode_documents(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(encoder.encode_queries(TEXTS), expected, atol=1e-4)
    update_json(directory / MODEL_CONFIG, prompts={"query": "w9 "}, default_prompt_name="query")
    assert_matches_reference(directory)


def test_similarity_function_sets_the_metric(save_model, tmp_path):
    directory = save_model()
    for name, metric in (("cosine", "cosine"), ("dot", "dot"), ("euclidean", "l2")):
        update_json(directory / MODEL_CONFIG, similarity_fn_name=name)
        with spann.Index.create(tmp_path / name, encoder=directory) as index:
            assert index.metric == metric
    update_json(directory / MODEL_CONFIG, similarity_fn_name="manhattan")
    with pytest.raises(spann.UnsupportedError, match="similarity_fn_name to 'manhattan'"):
        load(directory)
    assert load(directory, metric="l2").metric == "l2"


@pytest.mark.parametrize(
    "options",
    [{"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
)
def test_bert_tokenizer_config_overrides_tokenizer_json(save_model, options):
    directory = save_model()
    update_json(directory / "tokenizer_config.json", tokenizer_class="BertTokenizer", **options)
    assert_matches_reference(directory)
    assert load(directory).settings["features"] == ["tokenizer_config"]


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_byte_level_tokenizer_keeps_whitespace_and_lowercases(save_model, add_prefix_space):
    directory = save_model()
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"w123456789xW[]MASKmask.ĠĊ"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = ByteLevelBPETokenizer(vocabulary | {"Ġw": len(vocabulary)}, [("Ġ", "w")])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": add_prefix_space}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / TRANSFORMER_CONFIG).unlink()
    update_json(directory / "sentence_roberta_config.json", do_lower_case=True, max_seq_length=60)
    assert_matches_reference(directory)


def test_unsupported_options_are_rejected_by_name(save_model, tmp_path):
    original = save_model(modules.Dense(32, 8), modules.Normalize())
    pooler = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    for file_name, key, value in (
        (MODEL_CONFIG, "future_option", False),
        (MODEL_CONFIG, "model_type", "SparseEncoder"),
        (MODEL_CONFIG, "default_prompt_name", "undefined"),
        (TRANSFORMER_CONFIG, "future_option", 1),
        (TRANSFORMER_CONFIG, "query_length", 8),
        (TRANSFORMER_CONFIG, "transformer_task", "fill-mask"),
        (TRANSFORMER_CONFIG, "modality_config", pooler),
        (TRANSFORMER_CONFIG, "config_args", {"num_hidden_layers": 1}),
        (TRANSFORMER_CONFIG, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        ("1_Pooling/config.json", "future_option", "x"),
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("2_Dense/config.json", "activation_function", "torch.nn.Softplus"),
        ("2_Dense/config.json", "activation_function", "custom.Identity"),
        ("3_Normalize/config.json", "module_output_name", "other"),
        ("config.json", "is_decoder", True),
        ("config.json", "quantization_config", {"bits": 4}),
        ("adapter_config.json", "peft_type", "LORA"),
        ("tokenizer_config.json", "split_special_tokens", True),
    ):
        directory = shutil.copytree(original, tmp_path / "changed")
        update_json(directory / file_name, **{key: value})
        with pytest.raises(spann.UnsupportedError, match=key):
            load(directory)
        shutil.rmtree(directory)


@pytest.mark.parametrize(
    "class_name",
    [
        "custom_st.Pooling",
        *(f"sentence_transformers.models.{n}" for n in ("Dense", "LSTM", "Router")),
    ],
)
def test_unsupported_or_misplaced_module_is_rejected(save_model, class_name):
    path = save_model() / "modules.json"
    transformer, pooling = json.loads(path.read_text())
    path.write_text(json.dumps([transformer, pooling | {"type": class_name}]))
    with pytest.raises(spann.UnsupportedError, match=class_name.rpartition(".")[2]):
        load(path.parent)


def test_sentence_encoder_without_modules_json_needs_pooling(save_model):
    directory = save_model(pooling=modules.Pooling(32, "cls"))
    expected = SentenceTransformer(str(directory)).encode(TEXTS)
    (directory / "modules.json").unlink()
    with pytest.raises(spann.InvalidInputError, match="pooling: the files of"):
        load(directory)
    actual = load(directory, pooling="cls").encode_documents(TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_index_without_recorded_features_keeps_its_vectors(save_model):
    directory = save_model(modules.Dense(32, 32))
    expected = SentenceTransformer(str(directory)).encode(TEXTS)
    settings = {"window": 48, "query_prefix": "", "document_prefix": "", "quantize": False}
    assert load(directory).settings == settings
    options = {"truncate_dim": 8, "prompts": {"a": "w1 "}, "default_prompt_name": "a"}
    update_json(directory / MODEL_CONFIG, similarity_fn_name="manhattan", unknown=1, **options)
    update_json(directory / "2_Dense/config.json", use_residual=True)
    update_json(directory / "config.json", is_decoder=True)
    update_json(
        directory / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=False
    )
    revision = ModelFiles(str(directory), None).revision
    recorded = EncoderIdentity(
        name="text", model=str(directory), revision=revision, settings=settings
    )
    encoder = registry.load_identity(recorded)
    np.testing.assert_allclose(encoder.encode_queries(TEXTS), expected, atol=1e-4)
    assert encoder.settings == settings
    for changes, is_same in (({"features": ["truncate_dim"]}, True), ({"window": 9}, False)):
        other = recorded.model_copy(update={"settings": settings | changes})
        assert is_same_model(recorded, other) == is_same


def test_base_model_for_training_must_only_pool_by_the_mean(save_model):
    for layers, options, message in (
        ([], {"truncate_dim": 8}, "truncate_dim 8"),
        ([modules.Dense(32, 8)], {}, "a Dense module"),
        ([], {"pooling": modules.Pooling(32, "cls")}, "pooling_mode"),
        ([], {"pooling": modules.Pooling(32, include_prompt=False)}, "include_prompt"),
    ):
        with pytest.raises(spann.UnsupportedError, match=message):
            load_base_model(ModelFiles(str(save_model(*layers, **options)), None))
