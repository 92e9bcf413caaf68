"""Split text into passages that fit a model's window, and batch sequences by length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ..errors import InvalidInputError
from .protocol import Span

_OVERLAP = 1 / 8
_SENTENCE_ENDS = tuple(".!?\n\u3002")
_CHARACTERS_PER_BATCH = 1 << 17  # the tokenizer uses about 200 bytes per token


class PassageTokenizer:
    """A tokenizer that prepends `prefix`, and splits text into passages of `window` tokens.

    Attributes:
        prefix_length: The number of tokens in the prefix, with any start token. 0 if it is empty.
    """

    def __init__(
        self, tokenizer: Tokenizer, window: int, prefix: str, preprocess: Callable[[str], str]
    ) -> None:
        self.tokenizer, self.window = tokenizer, window
        self._prefix, self._preprocess = prefix, preprocess
        is_special = tokenizer.encode(prefix).special_tokens_mask if prefix else []
        self.prefix_length = len(is_special) - sum(is_special[-1:])
        self._capacity = window - len(self.tokenize_text(""))
        if self._capacity < 4:
            raise InvalidInputError(f"window: {window} leaves fewer than 4 tokens after the prefix")

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids of the prefix and `text`, with special tokens."""
        return self.tokenizer.encode(self._preprocess(self._prefix + text)).ids

    def tokenize_truncated(self, text: str, max_tokens: int) -> list[int]:
        """Return the token ids of `text`, truncated to `max_tokens`. The end token is kept."""
        ids = self.tokenize_text(text[: 32 * max_tokens])
        return ids if len(ids) <= max_tokens else [*ids[: max_tokens - 1], ids[-1]]

    def split_text(self, text: str) -> list[Span]:
        return [span for span, _ in self._tokenize_passages(text)]

    def _tokenize_passages(self, text: str) -> list[tuple[Span, list[int]]]:
        if len(text) <= 16 * self.window and len(ids := self.tokenize_text(text)) <= self.window:
            return [((0, len(text)), ids)]
        offsets = self._compute_token_offsets(text)
        passages, first, start = list[tuple[Span, list[int]]](), 0, 0
        while True:
            # Balance the lengths of the passages, so that the last one is not very short.
            remaining, stride = len(offsets) - 1 - first, self._capacity * (1 - _OVERLAP)
            passage_count = max(int(np.ceil((remaining - self._capacity) / stride)), 0) + 1
            length = min(int(remaining / passage_count + self._capacity / 4), self._capacity)
            end = _find_boundary(text, offsets, first + length, length // 4)
            end = len(offsets) - 1 if passage_count == 1 else end
            # Without its context, a word may have more tokens than it had in the full text.
            while (
                len(ids := self.tokenize_text(text[start : offsets[end]])) > self.window
                and end > first + 1
            ):
                end -= 1
            passages.append(((start, int(offsets[end])), ids))
            if end == len(offsets) - 1:
                return passages
            overlap = int((end - first) * _OVERLAP)
            first = _find_boundary(text, offsets, end - overlap // 2, overlap // 2)
            start = int(offsets[first])

    def _compute_token_offsets(self, text: str) -> np.ndarray:
        """Return the character offset of each token, followed by `len(text)`."""
        batches = []
        for first in range(0, len(text), _CHARACTERS_PER_BATCH):
            chunk = text[first : first + _CHARACTERS_PER_BATCH]
            spans = self.tokenizer.encode(chunk, add_special_tokens=False).offsets
            batches.append(first + np.array([start for start, _ in spans], np.int64))
        return np.concatenate([*batches, [len(text)]])

    def encode_texts(
        self, texts: Sequence[str], encode: Callable[[list[list[int]], np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return a vector for each text: the mean of its passages' vectors, weighted by length.

        `encode` receives the token ids of all passages, and the index in `texts` of each passage.
        """
        passages_by_text = [[ids for _, ids in self._tokenize_passages(text)] for text in texts]
        counts = np.array(list(map(len, passages_by_text)))
        passages = [ids for text_passages in passages_by_text for ids in text_passages]
        vectors = encode(passages, np.repeat(np.arange(len(texts)), counts))
        if len(passages) == len(texts):
            return vectors
        lengths = np.array([[len(ids)] for ids in passages], np.float32)
        starts = counts.cumsum() - counts
        return np.add.reduceat(vectors * lengths, starts) / np.add.reduceat(lengths, starts)


class TokenizerPair:
    """The `document` tokenizer and the `query` tokenizer, with the prefixes in `settings`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        window: int,
        settings: dict[str, Any],
        preprocess: Callable[[str], str] = str.strip,
    ) -> None:
        self.document = PassageTokenizer(tokenizer, window, settings["document_prefix"], preprocess)
        self.query = PassageTokenizer(tokenizer, window, settings["query_prefix"], preprocess)


def _find_boundary(text: str, offsets: np.ndarray, last: int, max_distance: int) -> int:
    """Return the index of a token to split before, at most `max_distance` tokens before `last`.

    The start of a sentence is preferred, and then the start of a word.
    """
    last = min(last, len(offsets) - 1)
    tokens = range(last, last - max_distance - 1, -1)
    gaps = [(i, text[offsets[i - 1] : offsets[i] + 1]) for i in tokens if i > 0]
    words = [(i, gap) for i, gap in gaps if gap[-2:] != gap[-2:].strip() or not gap.isascii()]
    sentences = (i for i, gap in words if gap[:-1].rstrip(" ").endswith(_SENTENCE_ENDS))
    return next(sentences, words[0][0] if words else last)


def pad_ids(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return `sequences` as a zero-padded matrix, and a mask that is False at the padding."""
    lengths = np.array([len(ids) for ids in sequences])
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    matrix = np.zeros(mask.shape, np.int64)
    matrix[mask] = [id_ for ids in sequences for id_ in ids]
    return matrix, mask


def batch_by_length(sequences: Sequence[Sequence[int]], max_tokens: int) -> list[list[int]]:
    """Group indices, longest sequence first, into batches of `max_tokens` with little padding."""
    batches: list[list[int]] = []
    width = 0
    for index in sorted(range(len(sequences)), key=lambda i: -len(sequences[i])):
        length = len(sequences[index])
        if not batches or (len(batches[-1]) + 1) * width > max_tokens or length + 8 < 0.8 * width:
            batches.append([])
            width = length
        batches[-1].append(index)
    return batches
