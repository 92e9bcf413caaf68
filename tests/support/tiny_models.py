"""Small randomly initialized models, saved in the format of transformers."""

import functools
import json

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = [f"w{n}" for n in range(200)]
_SPECIAL_TOKENS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}


def _make_tokenizer():
    tokens = [*_SPECIAL_TOKENS, *WORDS, ".", "query", ":", "x", "##x"]
    tokenizer = Tokenizer(models.WordPiece({token: n for n, token in enumerate(tokens)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", mask_token="[MASK]", model_max_length=48
    )


class TinyModels:
    def __init__(self, directory):
        torch.set_num_threads(1)  # Idle torch threads spin, which starves parallel test workers.
        self._directory = directory
        self.make_model = functools.cache(self._make_model)

    def _make_model(self, family):
        """Save a model of the architecture `family`, and return its directory."""
        torch.manual_seed(0)
        if family in ("dinov2", "vit"):
            image_size = 56 if family == "dinov2" else 32
            overrides = {"image_size": image_size, "patch_size": 8, "intermediate_size": 64}
        elif family == "wav2vec2":
            overrides = {"conv_dim": [16] * 3, "conv_kernel": [20, 8, 4], "conv_stride": [20, 4, 4]}
            overrides |= {
                "intermediate_size": 64,
                "num_conv_pos_embeddings": 16,
                "num_hidden_layers": 4,
            }
            overrides |= {"num_conv_pos_embedding_groups": 4}
        else:
            overrides = {"vocab_size": 210, "max_position_embeddings": 64, "pad_token_id": 1}
            overrides |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 64}
        config = transformers.AutoConfig.for_model(family, **_SIZES | overrides)
        model, directory = transformers.AutoModel.from_config(config), self._directory / family
        with torch.no_grad():  # Perturb the parameters, so that no bias is 0 and no scale is 1.
            for name, parameter in model.named_parameters():
                parameter += torch.randn_like(parameter) * (1 if "word" in name else 0.1)
        model.save_pretrained(directory)
        if family == "dinov2":
            sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
            transformers.BitImageProcessorPil(**sizes).save_pretrained(directory)
        elif family == "vit":
            transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(
                directory
            )
        elif family != "wav2vec2":
            _make_tokenizer().save_pretrained(directory)
        return directory


def update_json(path, **changes):
    """Set keys of the JSON object in `path`, creating the file if needed. None removes a key."""
    config = (json.loads(path.read_text()) if path.exists() else {}) | changes
    removed_keys = {key for key, value in changes.items() if value is None}
    path.write_text(json.dumps({key: config[key] for key in config.keys() - removed_keys}))
