"""Hugging Face sentence encoders, on ONNX Runtime."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer

from ..config import Metric
from ..errors import InvalidInputError, UnsupportedError
from ..parallel import map_chunks
from .backbone import check_adapter, find_unsupported_setting, read_backbone
from .features import FeatureSettings
from .hub import ModelFiles
from .networks import ExportedNetwork, TextNetwork
from .pooling import POOLING_MODES, PoolingHead
from .protocol import Encoder, Span
from .sentence import (
    DEFAULT_MODEL,
    check_sentence_configs,
    find_card_pooling,
    read_default_settings,
    read_max_window,
    read_metric,
)
from .tokenizer_config import load_tokenizer
from .tokens import PassageTokenizer, TokenizerPair, batch_by_length, pad_ids

_TOKENS_PER_BATCH = 512
_POOLED_OUTPUTS = ("sentence_embedding", "text_embeds")
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")


class TextSettings(FeatureSettings):
    window: Annotated[int, Field(ge=8)]
    query_prefix: str
    document_prefix: str
    quantize: bool = False
    pooling: str | None = None
    """A pooling mode, or an ONNX output. None is the mode in modules.json, or else the mean."""
    metric: Metric | None = None


class TextEncoder(Encoder):
    """Sentence encoders from the Hugging Face hub or a directory; all-MiniLM-L6-v2 by default."""

    def __init__(self, model: str | None, revision: str | None, **kwargs: Any) -> None:
        files = ModelFiles(model or DEFAULT_MODEL, revision, kwargs)
        files.resolve_modules_json()
        check_sentence_configs(files, "text")
        self._head = PoolingHead(files)
        settings = TextSettings.parse(**read_default_settings(files) | kwargs)
        if (window := settings.window) > (max_window := read_max_window(files)):
            raise InvalidInputError(f"window: expected at most {max_window}, received {window}")
        self.metric = settings.metric or read_metric(files)
        self._network = network = _load_network(files, settings)
        pooling = settings.pooling or _choose_pooling(files, self._head, network)
        self._is_pooled = pooling not in (None, *POOLING_MODES)
        self._head.modes = [pooling] if pooling else self._head.modes or ["mean"]
        if isinstance(network, ExportedNetwork):
            network.select_output(_choose_output(files, network, pooling), self._is_pooled)
        tokenizer = load_tokenizer(files)
        preprocess = _choose_preprocessing(files, tokenizer)
        self._tokenizers = TokenizerPair(tokenizer, window, dict(settings), preprocess)
        recorded = settings.model_copy(update={"pooling": pooling}).model_dump(exclude_none=True)
        super().__init__(files.model, files.revision, **recorded | files.features.to_settings())
        self.dim = self.encode_queries(["a"]).shape[1]

    def encode_documents(self, documents: Sequence[str]) -> np.ndarray:
        return self._encode_texts(self._tokenizers.document, documents)

    def encode_queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._encode_texts(self._tokenizers.query, queries)

    def split(self, text: str) -> list[Span]:
        return self._tokenizers.document.split_text(text)

    def _encode_texts(self, tokenizer: PassageTokenizer, texts: Sequence[str]) -> np.ndarray:
        def encode_passages(passages: list[list[int]], _: np.ndarray) -> np.ndarray:
            batches = batch_by_length(passages, _TOKENS_PER_BATCH if self._network.has_mask else 1)

            def encode_batch(chunk: slice) -> np.ndarray:
                ids, mask = pad_ids([passages[i] for i in batches[chunk.start]])
                output = self._network(ids, mask)
                if self._is_pooled:
                    return output[:, : self._head.truncate_dim]
                return self._head(output, mask, tokenizer.prefix_length)

            vectors = np.concatenate(map_chunks(len(batches), 1, encode_batch))
            return vectors[np.concatenate(batches).argsort()]

        return tokenizer.encode_texts(texts, encode_passages)


def _load_network(files: ModelFiles, settings: TextSettings) -> TextNetwork | ExportedNetwork:
    setting = find_unsupported_setting(files.read_json("config.json"))
    if not setting and files.find_path("model.safetensors"):
        if settings.pooling not in (None, *POOLING_MODES):
            raise _make_pooling_error(files, settings.pooling, [])
        return TextNetwork(read_backbone(files), settings.quantize)
    check_adapter(files)
    if not (path := files.find_path("onnx/model.onnx") or files.find_path("model.onnx")):
        cause = "no model.safetensors; pickled weights are never read"
        if setting:
            cause = f"needs one because its config.json has {setting}"
        raise UnsupportedError(f"the model {files.label} has no ONNX file, and {cause}")
    if settings.quantize:
        raise UnsupportedError(f"quantize: {files.model} runs from its ONNX file, unmodified")
    for name in ("onnx/model.onnx_data", "model.onnx_data"):  # download any external weights
        if files.find_path(name):
            break
    return ExportedNetwork(path)


def _choose_pooling(
    files: ModelFiles, head: PoolingHead, network: TextNetwork | ExportedNetwork
) -> str | None:
    """Return the default of the `pooling` setting."""
    if not files.features.is_new:
        return None
    outputs = network.outputs if isinstance(network, ExportedNetwork) else []
    pooled_output = next((name for name in _POOLED_OUTPUTS if name in outputs), None)
    if pooled_output and head.includes_prompt:
        return pooled_output
    if head.modes:
        return None
    if mode := find_card_pooling(files):
        return None if mode == "mean" else mode
    # Sentence Transformers pools a plain checkpoint by the mean. An export or a partial copy of
    # a sentence encoder has lost the mode that it was trained with.
    if outputs or files.find_path("modules.json") or files.find_path("1_Pooling/config.json"):
        raise _make_pooling_error(files, None, outputs)
    return None


def _choose_output(files: ModelFiles, network: ExportedNetwork, pooling: str | None) -> str:
    """Return the name of the ONNX output that `pooling` needs."""
    if pooling and pooling not in POOLING_MODES:
        if pooling not in network.outputs:
            raise _make_pooling_error(files, pooling, network.outputs)
        return pooling
    first = network.outputs[0]
    name = next((name for name in network.outputs if name in _TOKEN_OUTPUTS), first)
    if name == "logits":
        files.features.reject_option("ONNX file", "the first output", name)
    return name if name != first and files.features.enable("token_embeddings") else first


def _make_pooling_error(files: ModelFiles, pooling: str | None, outputs: list[str]) -> Exception:
    choices = ", ".join([*POOLING_MODES, *(o for o in outputs if o not in _TOKEN_OUTPUTS)])
    if pooling:
        return InvalidInputError(f"pooling: expected one of {choices}, received {pooling!r:.80}")
    return InvalidInputError(
        f"pooling: the files of {files.model} do not state it; set it to one of {choices}, as "
        """the model card specifies, such as --encoder-settings '{"pooling": "cls"}'"""
    )


def _choose_preprocessing(files: ModelFiles, tokenizer: Tokenizer) -> Callable[[str], str]:
    """Return the function to apply before `tokenizer`: the identity, given every feature."""
    has_space_tokens = tokenizer.encode("\n a \n").ids != tokenizer.encode("a").ids
    keeps_spaces = has_space_tokens and files.features.enable("whitespace")
    strip: Callable[[str], str] = str if keeps_spaces else str.strip
    lowercase = files.read_json("sentence_bert_config.json").get("do_lower_case")
    if lowercase and "do_lower_case" not in files.features:
        return lambda text: strip(text).lower()
    return strip
