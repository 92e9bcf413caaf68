"""A Sentence Transformers model's configuration: window, prefixes and metric."""

import re
from typing import Any

from ..config import Metric
from .backbone import get_position_offset
from .features import SupportedValues
from .hub import ModelFiles

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_DEFAULT_WINDOW = 512  # longer passages cost more attention, and get less specific vectors
_INSTRUCTION = "Represent this sentence for searching relevant passages: "
_E5 = r"(^|[/-])e5-(small|base|large)(-v2|-unsupervised)?$"
_MODEL_CARD_PREFIXES = {
    _E5: ("query: ", "passage: "),
    r"bge-(small|base|large)-en|mxbai-embed-large|arctic-embed-(xs|s|m|l)$": (_INSTRUCTION, ""),
    r"nomic-embed-text|modernbert-embed": ("search_query: ", "search_document: "),
}
_MODEL_CARD_POOLING = {
    rf"{_E5}|/(all-minilm-l(6|12)|all-mpnet-base)-v2$": "mean",
    r"/bge-(small|base|large)-en(-v1\.5)?$": "cls",
}
_METRICS: dict[str, Metric] = {"cosine": "cosine", "dot": "dot", "euclidean": "l2"}
_SUPPORTED_MODEL_CONFIG: SupportedValues = {
    **dict.fromkeys(("__version__", "requirements", "prompts", "default_prompt_name")),
    **dict.fromkeys(("similarity_fn_name", "truncate_dim")),
    "model_type": ("SentenceTransformer",),
}
_LOADER_ARGUMENTS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
)
_SUPPORTED_TRANSFORMER_CONFIG: SupportedValues = {
    **dict.fromkeys(("max_seq_length", "do_lower_case", "unpad_inputs", "backend")),
    **dict.fromkeys(_LOADER_ARGUMENTS, ({}, {"trust_remote_code": True})),
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
}


def _find_transformer_config(files: ModelFiles) -> str:
    name, *old_names = _TRANSFORMER_CONFIGS
    if files.read_json(name):
        return name
    return next((old for old in old_names if files.read_optional_json(old, "do_lower_case")), name)


def read_transformer_config(files: ModelFiles) -> dict[str, Any]:
    return files.read_json(_find_transformer_config(files))


def check_sentence_configs(files: ModelFiles, modality: str) -> None:
    """Reject a new model whose options for inputs of `modality` are unsupported."""
    check_config, name = files.features.check_config, _find_transformer_config(files)
    check_config(MODEL_CONFIG, files.read_json(MODEL_CONFIG), _SUPPORTED_MODEL_CONFIG)
    modalities = {modality: {"method": "forward", "method_output_name": "last_hidden_state"}}
    supported = {**_SUPPORTED_TRANSFORMER_CONFIG, "modality_config": (modalities,)}
    check_config(name, files.read_json(name), supported)


def read_metric(files: ModelFiles) -> Metric:
    if (name := files.read_json(MODEL_CONFIG).get("similarity_fn_name")) and name not in _METRICS:
        files.features.reject_option(MODEL_CONFIG, "similarity_fn_name", name)
    return _METRICS.get(name, "cosine")


def read_max_window(files: ModelFiles) -> int:
    """Return the number of tokens that the model has position embeddings for."""
    config = files.read_json("config.json")
    return config.get("max_position_embeddings", _DEFAULT_WINDOW) - get_position_offset(config)


def read_default_settings(files: ModelFiles) -> dict[str, Any]:
    """Return the model's default `window`, `query_prefix` and `document_prefix`."""
    window = read_transformer_config(files).get("max_seq_length")
    if not window:
        window = files.read_json("tokenizer_config.json").get("model_max_length", _DEFAULT_WINDOW)
    window = int(min(window, read_max_window(files), _DEFAULT_WINDOW))
    query_prefix, document_prefix = _read_prefixes(files)
    return {"window": window, "query_prefix": query_prefix, "document_prefix": document_prefix}


def _read_prefixes(files: ModelFiles) -> tuple[str, str]:
    """Return the prompts for queries and documents, else the default prompt, else the card's."""
    config = files.read_json(MODEL_CONFIG)
    prompts, default_name = config.get("prompts") or {}, config.get("default_prompt_name")
    if default_name and default_name not in prompts:
        files.features.reject_option(MODEL_CONFIG, "default_prompt_name", default_name)
    document_prompt = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
    if prompts.get("query") or document_prompt:
        return prompts.get("query") or "", document_prompt
    if default_prompt := prompts.get(default_name):
        return default_prompt, default_prompt
    return _look_up_model_card(files, _MODEL_CARD_PREFIXES) or ("", "")


def find_card_pooling(files: ModelFiles) -> str | None:
    """Return the pooling mode of a well-known model, whose ONNX exports do not state it."""
    return _look_up_model_card(files, _MODEL_CARD_POOLING)


def _look_up_model_card[T](files: ModelFiles, by_pattern: dict[str, T]) -> T | None:
    name = files.model.lower()
    return next((value for pattern, value in by_pattern.items() if re.search(pattern, name)), None)
