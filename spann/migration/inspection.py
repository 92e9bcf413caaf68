"""Describe and verify a format 1 index without changing it."""

from contextlib import ExitStack
from pathlib import Path, PurePath

import numpy as np

from ..cluster.maintenance import merge_stats
from ..parallel import open_progress_bar, show_progress
from ..results import Stats
from .data_file import DataFile
from .source import Format1Index, translate_read_errors

_RECIPE_KEY, _PASSAGE_ID_PREFIX = "spann.encoding", "\x1f"


def describe_index(path: Path) -> Stats:
    with ExitStack() as resources:
        source = Format1Index(path, resources)
        with translate_read_errors(path):
            shards = list(map(_describe_file, source.files))
        stats = merge_stats(shards, None) if len(shards) > 1 else shards[0]
        stats = stats.model_copy(update={"count": source.count_rows()})
        if not (recipe := source.metadata.get(_RECIPE_KEY)):
            return stats
        label = recipe["encoder"]["model"] or recipe["encoder"]["name"]
        label = PurePath(label).name if PurePath(label).is_absolute() else label
        fields = {"count": _count_records(source), "passages": stats.count, "encoder": label}
        return stats.model_copy(update=fields)


def _describe_file(file: DataFile) -> Stats:
    meta, (dtype, metric, dim) = file.meta, file.vector_format
    lengths = file.read_array("list_counts")[file.read_array("list_offsets") != -1]
    array_sizes = (np.prod(shape) * np.dtype(t).itemsize for t, shape in meta["shapes"].values())
    return Stats.parse(
        count=file.count_primary_rows(),
        dim=dim,
        dtype=dtype,
        metric=metric,
        lists=len(lengths),
        list_lengths=np.histogram(lengths, 20, (0, lengths.max(initial=1)))[0].tolist(),
        copies=round((int(lengths.sum()) + meta["unfolded_entries"]) / max(meta["count"], 1), 2),
        longest_list=int(lengths.max(initial=0)),
        code_bits=meta["layout"][2],
        memory_bytes=int(sum(array_sizes)),
        disk_bytes=file.path.stat().st_size,
        unfolded_entries=meta["unfolded_entries"],
        payload_indexes=sorted({column.split(" ", 2)[2] for column in meta["indexed_columns"]}),
        shard_rows=[meta["count"]],
    )


def _count_records(source: Format1Index) -> int:
    """Read and verify every row. With an encoder, only a record's first passage is counted."""
    record_count, has_passages = 0, _RECIPE_KEY in source.metadata
    with open_progress_bar("checking rows", source.count_rows()) as bar:
        for ids, _, _ in source.read_batches():
            record_count += len(ids)
            if has_passages:
                record_count -= sum(str(id_).startswith(_PASSAGE_ID_PREFIX) for id_ in ids)
            bar.update(len(ids))
    return record_count


def verify_index(path: Path, progress: bool) -> int:
    """Raise DamagedIndexError if a checksum or a count is wrong. Return the record count."""
    with ExitStack() as resources, show_progress(progress):
        source = Format1Index(path, resources)
        for file in source.files:
            with translate_read_errors(file.path):
                file.verify_derived_values()
        return _count_records(source)
