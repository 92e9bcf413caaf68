"""Train on recordings or drawings, some of which have a transcript or a label."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..collection.documents.encoding import check_file
from ..encoders.protocol import SUFFIXES
from ..encoders.training.report import Report
from ..errors import InvalidInputError, prefix_errors, require_extra
from ..ingest.documents import read_file_bytes
from ..ingest.entries import Columns, Entry, TableReader, find_key
from ..ingest.text import read_lines, use_encoding
from ..parallel import open_progress_bar, show_progress
from .inputs import check_min_count, compute_digest, open_entries

_MIN_FILES, _MAX_DRAWINGS = 20, 200_000
# Spaces and punctuation separate words, so the combining marks of every script stay in a word.
_WORD = re.compile(r"[^\s\0-\x1f.,;:!?\"()\[\]\u2013-\u201f\u2026\u3001\u3002-]+")
_LABEL_FROM_PATH: dict[str, Callable[[PurePosixPath], str]] = {
    "name": lambda path: path.stem,
    "folder": lambda path: str(path.parent),
}

Example = tuple[Entry, str]
"""A file's entry, and its label or transcript, which may be empty."""


def _read_examples(files: Any, column: str, label: str | None, media_type: str) -> list[Example]:
    """List the examples. `label` is a table's column, or `name` or `folder` for a directory."""
    columns = Columns.parse(file=column)
    source = open_entries(files, columns, SUFFIXES[media_type])
    if label is None:
        return [(entry, "") for entry in source]
    if not isinstance(source, TableReader):
        if label not in _LABEL_FROM_PATH:
            names = " or ".join(_LABEL_FROM_PATH)
            raise InvalidInputError(f"a directory has no column {label!r}; expected {names}")
        return [(entry, _LABEL_FROM_PATH[label](PurePosixPath(str(entry.id)))) for entry in source]
    payloads = ((entry, entry.payload or {}) for entry in source)
    cells = [(entry, payload.get(find_key(payload, label))) for entry, payload in payloads]
    if all(cell is None for _, cell in cells):
        raise InvalidInputError(f"expected a column {label!r} with at least one value")
    return [(entry, "" if cell is None else str(cell).strip().casefold()) for entry, cell in cells]


def _parse_files[T](examples: Sequence[Example], parse: Callable[[bytes], T]) -> Iterator[T]:
    with open_progress_bar("reading", len(examples)) as bar:
        for (location, _, content, _), _ in examples:
            has_single_name = isinstance(content, bytes) or str(content) == location
            source = location if has_single_name else f"{content}, for {location}"
            with prefix_errors(f"cannot read {source}"):
                yield parse(read_file_bytes(check_file(content)))
            bar.update()


def train_yolat(
    files: Any,
    out: Any,
    *,
    file: str = "file",
    label: str | None = None,
    encoding: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Train a YOLaT encoder on SVG drawings.

    Args:
        files: One or more paths of tables, or of directories of SVG files.
        out: The output directory for the model.
        file: The table column with the file names.
        label: The column whose value similar drawings share. For a directory, `"name"` or
            `"folder"`. With None, each drawing is matched with an augmented copy of itself.
        encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
        progress: Whether to show progress bars.
        **settings: `steps`, `seed`, `device` and `overwrite`, as for `spann train yolat`.

    Returns:
        The report of each system's metrics on held-out drawings.

    Raises:
        InvalidInputError: A setting is invalid, a file is unreadable, or the number of drawings
            or labels is out of range.
        IndexExistsError: `out` has other files, or has a model and `overwrite` is not set.
        UnsupportedError: The `train` extra is not installed, or `device` is unavailable.

    Example:
        >>> report = train_yolat("icons", "icon-model", label="folder")
        >>> mrr = report.scores("YOLaT")["MRR"].mean()
    """
    with require_extra("training", "train"):
        from ..encoders.training.trainer import Trainer, check_output_directory
        from ..encoders.yolat.encoder import parse_graph
        from ..encoders.yolat.training import DrawingSettings, train_and_save
    check_output_directory(config := DrawingSettings.parse(out=out, **settings))
    with use_encoding(encoding):
        examples = _read_examples(files, file, label, "drawing")
    check_min_count(count := len(examples), _MIN_FILES, "drawings")
    if count > _MAX_DRAWINGS:
        raise InvalidInputError(f"expected at most {_MAX_DRAWINGS:,} drawings, found {count:,}")
    ids: dict[Any, int] = {}
    labels = np.array([ids.setdefault(name or i, len(ids)) for i, (_, name) in enumerate(examples)])
    if label and not 1 < len(ids) <= count - 10:
        raise InvalidInputError(
            "label: expected at least 2 labels, and 10 drawings that repeat one; found "
            f"{len(ids):,} labels among {count:,} drawings"
        )
    with show_progress(progress):
        graphs = list(_parse_files(examples, parse_graph))
        digest = compute_digest([labels, *(graph.curves for graph in graphs)])
        with Trainer(config, digest) as trainer:
            return train_and_save(graphs, labels, trainer)


def _split_words(transcript: str) -> list[str]:
    return _WORD.findall(transcript.casefold())


def _read_lexicon(path: Path) -> dict[str, list[str]]:
    """Read a lexicon in CMUdict or Kaldi format: a word and then its phonemes on each line."""
    rows = (re.split(r"[\s,;]+", line.partition(" #")[0].strip()) for _, line in read_lines(path))
    # The first pronunciation of a word is used, without stress marks.
    return {
        word.casefold(): [re.sub(r"(?<=[A-Z])[012]$", "", symbol) for symbol in phonemes if symbol]
        for word, *phonemes in reversed([*rows])
    }


def train_unispeech(
    files: Any,
    out: Any,
    *,
    file: str = "file",
    transcript: str = "transcript",
    lexicon: Any = None,
    encoding: str | None = None,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Train a UniSpeech encoder on recordings, some of which have a transcript.

    Args:
        files: One or more paths of tables, or of directories of audio files.
        out: The output directory for the model.
        file: The table column with the file names.
        transcript: The column with the transcripts. For a directory, `"name"` or `"folder"`.
            A recording with an empty transcript is used as unlabeled data.
        lexicon: The path of a pronunciation lexicon. With None, the units are letters.
        encoding: The encoding of text files that have no byte-order mark. By default, UTF-8.
        progress: Whether to show progress bars.
        **settings: `base`, `hours`, `steps`, `keep_joint`, `seed`, `device` and `overwrite`, as
            for `spann train unispeech`.

    Returns:
        The report of each system's metrics on held-out recordings.

    Raises:
        InvalidInputError: A setting is invalid, a file is unreadable, a word is not in `lexicon`,
            or there are too few transcripts.
        IndexExistsError: `out` has other files, or has a model and `overwrite` is not set.
        UnsupportedError: The `train` extra is not installed, or `base` or `device` is unsupported.

    Example:
        >>> report = train_unispeech("recordings.csv", "speech-model", lexicon="cmudict.dict")
        >>> ndcg = report.scores("UniSpeech objective")["nDCG@10"].mean()
    """
    with require_extra("training", "train"):
        from ..encoders.training.trainer import Trainer, check_output_directory
        from ..encoders.unispeech import training
        from ..encoders.unispeech.audio import decode_audio
    check_output_directory(config := training.SpeechSettings.parse(out=out, **settings))
    with use_encoding(encoding):
        phonemes = None if lexicon is None else _read_lexicon(Path(lexicon))
        examples, transcripts = _read_examples(files, file, transcript, "speech"), []
    order = np.random.default_rng(config.seed).permutation(len(examples))
    examples = sorted((examples[i] for i in order), key=lambda pair: not _split_words(pair[1]))
    for entry, text in examples:
        words = _split_words(text)
        if phonemes is not None and (missing := [w for w in words if not phonemes.get(w)]):
            raise InvalidInputError(f"{entry.location}: the lexicon lacks {missing[0]!r}")
        units = [unit for word in words for unit in (phonemes[word] if phonemes else word)]
        transcripts += [training.Transcript(entry.location, words, units)] if words else []
    check_min_count(len(transcripts), _MIN_FILES, "recordings with a transcript")
    training.compute_held_out_gains(transcripts)  # validate them before the slow audio decoding
    with show_progress(progress):
        corpus = training.SpeechCorpus(_parse_files(examples, decode_audio), transcripts, config)
        digest = compute_digest([repr([item.units for item in transcripts]), corpus.digest])
        del transcripts[len(corpus.frames) :]
        with Trainer(config, digest) as trainer:
            return training.train_and_save(corpus, transcripts, trainer)
