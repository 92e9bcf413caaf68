"""Describe, verify and back up a sharded index as a whole."""

import heapq
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby, repeat
from operator import itemgetter
from pathlib import Path

import numpy as np

from ..errors import DamagedIndexError
from ..parallel import open_progress_bar
from ..results import Stats
from ..shard.reader import LocalReader
from ..storage.directory import stage_index
from ..storage.ids import decode_id, encode_id
from ..storage.manifest import sync_path
from .generation import (
    ROUTING,
    TUNING,
    Generation,
    get_shard_directory,
    read_checksummed,
    write_state,
)
from .transport import LocalTransport

_SUMMED_STATS = ("count", "lists", "memory_bytes", "disk_bytes", "unfolded_entries")


def merge_stats(shards: list[Stats], maintenance_error: str | None) -> Stats:
    totals = {name: sum(getattr(shard, name) for shard in shards) for name in _SUMMED_STATS}
    longest, bins = max(shard.longest_list for shard in shards), len(shards[0].list_lengths)
    midpoints = [(np.arange(bins) + 0.5) / bins * shard.longest_list for shard in shards]
    weights = [shard.list_lengths for shard in shards]
    entry_count = sum(shard.copies * shard.shard_rows[0] for shard in shards)
    errors = [maintenance_error, *(shard.upkeep_error for shard in shards)]
    histogram, _ = np.histogram(midpoints, bins, (0, max(longest, 1)), weights=weights)
    merged = {
        "copies": round(entry_count / max(totals["count"], 1), 2),
        "longest_list": longest,
        "list_lengths": histogram.tolist(),
        "shard_rows": [shard.shard_rows[0] for shard in shards],
        "upkeep_error": next(filter(None, errors), None),
        "read_error": next(filter(None, (shard.read_error for shard in shards)), None),
    }
    return shards[0].model_copy(update=totals | merged)


def verify_router_files(directory: Path) -> None:
    """Read the files of the generation in `directory`, which verifies their checksums."""
    Generation(directory)
    read_checksummed(directory / TUNING)


def verify_copies(path: Path, readers: list[LocalReader]) -> None:
    """Check that every id has one primary row, and that every copy equals it."""
    merged = heapq.merge(*(_scan_shard(reader, number) for number, reader in enumerate(readers)))
    with open_progress_bar("checking copies", sum(reader.count(None) for reader in readers)) as bar:
        for key, group in groupby(merged, itemgetter(0)):
            _, numbers, is_copy, contents = zip(*group, strict=True)
            if is_copy.count(False) != 1 or len(set(contents)) > 1:
                raise DamagedIndexError(
                    f"{path} is damaged: the id {decode_id(key)!r} is in the shards {numbers}, but "
                    "not as one primary row and equal copies; restore a backup"
                )
            bar.update(len(numbers))


def _scan_shard(reader: LocalReader, number: int) -> Iterator[tuple[bytes, int, bool, bytes]]:
    for records in reader.scan_records():
        keys = map(encode_id, records.unpack_ids())
        contents = map(bytes.__add__, map(bytes, records.bodies), records.documents, strict=True)
        yield from zip(keys, repeat(number), records.is_copy.tolist(), contents)


def backup_shards(
    generation: Generation, transport: LocalTransport, target: Path, overwrite: bool
) -> None:
    """The copy is a new generation, which no router owns. It is verified before it is published."""
    shards = list(map(transport.get_shard, generation.shard_numbers))
    with stage_index(target, overwrite) as copy:
        copy.mkdir()
        for name in (ROUTING, TUNING):
            if (generation.directory / name).exists():
                sync_path(Path(shutil.copy(generation.directory / name, copy)))
        for number, shard in enumerate(shards):
            shard.backup(get_shard_directory(copy, number), overwrite=False)
        write_state(copy, generation.state.model_copy(update={"owner": None, "is_claimed": False}))
        verify_router_files(copy)
        with ExitStack() as cleanup:  # no write has run since the shards were copied
            readers = [cleanup.enter_context(shard.open_reader()) for shard in shards]
            verify_copies(generation.directory.parent, readers)
