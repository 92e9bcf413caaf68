"""Distinguish documents from vectors. A document is text, a file path, bytes or a Pillow image."""

import io
import os
import sys
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError
from .files import VECTOR_SUFFIXES, get_format_suffix
from .text import read_lines


def is_document(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, (str, bytes, os.PathLike, *([pillow.Image] if pillow else [])))


def is_vector_file(value: Any) -> bool:
    is_path = isinstance(value, str | os.PathLike)
    return is_path and get_format_suffix(Path(value)) in VECTOR_SUFFIXES


def has_documents(values: Any) -> bool:
    """Return whether `values` is a list, array or data frame column that contains a document."""
    has_object_dtype = getattr(getattr(values, "dtype", None), "kind", "") in tuple("UOT")
    return (isinstance(values, list | tuple) or has_object_dtype) and any(map(is_document, values))


def extract_documents(queries: Any, is_text: bool) -> list[Any] | None:
    """Return the documents in `queries`, or None if they are vectors or vector files.

    If `is_text`, each Path is replaced by the lines of that file.
    """
    if is_vector_file(queries):
        return None
    items = [queries] if is_document(queries) else list(queries) if has_documents(queries) else []
    if all(isinstance(item, os.PathLike) and is_vector_file(item) for item in items):
        return None
    documents: list[Any] = []
    for item in items:
        if is_text and isinstance(item, os.PathLike):
            documents += (line for _, line in read_lines(Path(item)))
        else:
            documents.append(item)
    return documents


def read_file_bytes(document: Any) -> bytes:
    """Return the bytes of a `document` that is a path, bytes or a Pillow image (as a TIFF)."""
    if isinstance(document, bytes):
        return document
    if isinstance(document, str | os.PathLike):
        try:
            return Path(document).read_bytes()
        except OSError as error:
            raise InvalidInputError(f"cannot read {document}: {error.strerror}") from None
    if not is_document(document):
        raise InvalidInputError(f"expected a file's path or bytes, received {document!r:.80}")
    document.save(buffer := io.BytesIO(), "TIFF", exif=document.getexif())
    return buffer.getvalue()
