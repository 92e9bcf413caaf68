"""Load a model's tokenizer, with the options in other files that override tokenizer.json."""

import re

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from ..errors import InvalidInputError
from .hub import ModelFiles
from .sentence import read_transformer_config

_BERT_TOKENIZER = re.compile(r"(bert|distilbert|electra|mpnet)(tokenizer(fast)?)?", re.IGNORECASE)
_ROBERTA_TOKENIZER = re.compile(r"(roberta|gpt2)(tokenizer(fast)?)?", re.IGNORECASE)


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    """Return a tokenizer that neither pads nor truncates."""
    path = files.get_path("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises a bare Exception
        raise InvalidInputError(f"{path} is corrupt: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _apply_tokenizer_config(files, tokenizer)
    lowercase = read_transformer_config(files).get("do_lower_case")
    if lowercase and files.features.enable("do_lower_case"):
        existing = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
    return tokenizer


def _apply_tokenizer_config(files: ModelFiles, tokenizer: Tokenizer) -> None:
    """Apply the options that the tokenizer classes of transformers read, with their defaults."""
    if not (config := files.read_optional_json("tokenizer_config.json", "tokenizer_config")):
        return
    if config.get("split_special_tokens"):
        files.features.reject_option("tokenizer_config.json", "split_special_tokens", True)
    name = config.get("tokenizer_class") or files.read_json("config.json").get("model_type", "")
    component: object
    normalizer, pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    if _BERT_TOKENIZER.fullmatch(name) and isinstance(normalizer, normalizers.BertNormalizer):
        component, options = (
            normalizer,
            {
                "lowercase": config.get("do_lower_case", True),
                "strip_accents": config.get("strip_accents"),
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            },
        )
    elif _ROBERTA_TOKENIZER.fullmatch(name) and isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        component, options = (
            pre_tokenizer,
            {"add_prefix_space": bool(config.get("add_prefix_space"))},
        )
    else:
        return
    for key, value in options.items():
        if getattr(component, key) != value and files.features.enable("tokenizer_config"):
            setattr(component, key, value)
