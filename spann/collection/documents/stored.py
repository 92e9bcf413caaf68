"""Read the records of existing indexes as documents, to encode them again."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InvalidInputError, prefix_errors
from ...ingest.entries import Entry, find_key, parse_file_cell
from ..backend import CollectionReader
from ..recipe import Recipe


class StoredEntries:
    """The records of (path, snapshot) pairs, with the payload key `recipe.field` as content.

    An index keeps only a file's name, which is its id if it came from a directory. A relative name
    starts at the working directory.
    """

    def __init__(self, snapshots: Sequence[tuple[Path, CollectionReader]], recipe: Recipe) -> None:
        self._snapshots, self._recipe = snapshots, recipe

    def __iter__(self) -> Iterator[Entry]:
        field = self._recipe.field
        for path, reader in self._snapshots:
            for row in reader.export(None):
                location, payload = f"id {row.id!r} of {path}", dict(row.payload or {})
                key = find_key(payload, field)
                if not self._recipe.is_text:
                    with prefix_errors(location):
                        file, _ = parse_file_cell(payload.get(key, row.id), Path())
                    yield Entry(location, row.id, file, row.payload)
                elif isinstance(payload.get(key), str):
                    text = payload.pop(key)
                    yield Entry(location, row.id, text, payload)
                else:
                    raise InvalidInputError(
                        f"{location}: expected text under the payload key {field!r}, found the "
                        f"keys {list(payload)!r:.200}; --text names the key"
                    )
