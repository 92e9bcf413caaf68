"""Split text into normalized tokens, under the options of Qdrant's text indexes.

A word is a run of letters, digits and combining marks, which ICU splits further where a script
uses no spaces. ICU alone would keep "l'école" and "user_id" whole, which Qdrant splits.

Text indexes store tokens, so a change to them is a change of the file format.
"""

import re
import unicodedata
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from ..config import Settings

_ASCII_WORD_PATTERN = re.compile(r"[0-9A-Za-z]+")
_WORD = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*"
_LATIN_LETTER = r"\p{Latin}\p{M}*"
# Soft hyphens, joiners, direction marks and variation selectors. U+200B separates words.
_INVISIBLE = r"[\p{Default_Ignorable_Code_Point}--\u200b]"
_SEPARATOR = r"[\s\p{P}]"
_MAX_PREFIX_LENGTH = 256  # the size of a word's prefixes is quadratic in its length

TokenLength = Annotated[StrictInt, Field(ge=0, lt=2**32)]


@cache
def _compile_pattern(pattern: str) -> Any:
    import regex

    return regex.compile(pattern, regex.VERSION1)


def has_separator(text: str) -> bool:
    """Return whether `text` has whitespace or punctuation, which no word extends across."""
    return _compile_pattern(_SEPARATOR).search(text) is not None


def _fold_case(word: str) -> str:
    # U+0130, the Turkish capital of "i", folds to "i" and a combining dot.
    return unicodedata.normalize("NFKC", word.casefold().replace("i\u0307", "i"))


def _fold_to_ascii(word: str) -> str:
    """Transliterate Latin letters only, since the marks of other scripts distinguish words."""
    from anyascii import anyascii

    return _compile_pattern(_LATIN_LETTER).sub(lambda letter: anyascii(letter[0]), word)


class Tokenizer(Settings):
    """The options of a text index. Token lengths are in code points, after normalization."""

    tokenizer: Literal["word", "multilingual", "whitespace", "prefix"] = "word"
    lowercase: StrictBool = True
    ascii_folding: StrictBool = False
    min_token_len: TokenLength | None = None
    max_token_len: TokenLength | None = None

    @model_validator(mode="after")
    def _check_token_lengths(self) -> Self:
        min_length, max_length = self.min_token_len or 1, self.max_token_len
        if max_length is not None and max_length < min_length:
            raise ValueError(f"max_token_len: expected {min_length} or more, received {max_length}")
        return self

    def split_words(self, text: str) -> list[str]:
        """Return the words of `text`, before case folding and length limits."""
        if text.isascii():
            is_whitespace = self.tokenizer == "whitespace"
            return text.split() if is_whitespace else _ASCII_WORD_PATTERN.findall(text)
        # Not NFKC yet, which would join "™" to the word before it, and decompose Thai vowels.
        text = unicodedata.normalize("NFC", _compile_pattern(_INVISIBLE).sub("", text))
        if self.tokenizer == "whitespace":
            return text.split()
        from icu4py.breakers import WordBreaker

        # With a space between runs, the words of one run do not depend on the others.
        runs = " ".join(_compile_pattern(_WORD).findall(text))
        return " ".join(WordBreaker(runs, "")).split()

    def _normalize_word(self, word: str) -> str:
        word = unicodedata.normalize("NFKC", word)
        word = _fold_to_ascii(word) if self.ascii_folding else word
        return _fold_case(word) if self.lowercase else word

    def tokenize_query(self, text: str) -> list[str]:
        """Return the tokens that a document must have to contain `text`."""
        tokens = [
            (word.lower() if self.lowercase else word)
            if word.isascii()
            else self._normalize_word(word)
            for word in self.split_words(text)
        ]
        min_length, max_length = self.min_token_len, self.max_token_len
        if min_length:
            tokens = [token for token in tokens if len(token) >= min_length]
        if max_length and self.tokenizer == "prefix":
            return [token[:max_length] for token in tokens]
        return [token for token in tokens if len(token) <= max_length] if max_length else tokens

    def tokenize_document(self, text: str) -> list[str]:
        """Return the tokens under which `text` is indexed, in order and with repeats."""
        tokens = self.tokenize_query(text)
        if self.tokenizer != "prefix":
            return tokens
        lengths = range(self.min_token_len or 1, _MAX_PREFIX_LENGTH + 1)
        return [
            token[:length]
            for token in tokens
            for length in (*lengths[: len(token) - lengths.start], len(token))
        ]


DEFAULT_TOKENIZER = Tokenizer()
