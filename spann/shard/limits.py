"""The number of rows that one data file can still take."""

from ..config import MAX_ROWS
from ..errors import InvalidInputError
from ..storage.version import MAX_LISTS, Version


def count_free_rows(version: Version) -> int:
    """Each new row, and each delta that is not flushed yet, may split one posting list."""
    free_lists = MAX_LISTS - len(version.arrays["list_offsets"]) - version.meta.unfolded_entries
    return max(min(MAX_ROWS - version.meta.count, free_lists), 0)


def check_free_rows(subject: str, new_row_count: int, free_row_count: int) -> None:
    if new_row_count > free_row_count:
        raise InvalidInputError(
            f"{subject} can take {free_row_count:,} more rows, and this write adds "
            f"{new_row_count:,}: one file holds at most {MAX_ROWS:,} rows in {MAX_LISTS:,} "
            "posting lists; build with more shards"
        )
