"""An immutable map from page numbers to checksums, whose updates share most of their memory."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

NO_ENTRIES = np.zeros(0, np.int64)
_CHECKSUM_MASK = 0xFFFFFFFF
_SENTINEL = np.array([2**63 - 1])
_MERGE_FACTOR = 64
"""Changes are merged at sqrt(this times the entry count), which balances copying and merging."""


def compute_checksum(page: bytes | memoryview) -> int:
    """Return the CRC-32 of `page`, but never 0, which stands for an absent page."""
    return crc32(page) or 1


def _override_entries(entries: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Merge two ascending arrays. `changes` replace the `entries` of the same pages."""
    indices = entries.searchsorted(changes & ~_CHECKSUM_MASK)
    merged = np.concatenate([entries, changes])
    is_kept = np.ones(len(merged), bool)
    is_kept[indices[entries[indices] >> 32 == changes >> 32]] = False
    merged = merged[is_kept]
    merged.sort(kind="stable")  # merges the two ascending runs in linear time
    return merged


class PageChecksums(NamedTuple):
    """An entry is `page number << 32 | checksum`. Each array ascends, and ends in a sentinel."""

    base: np.ndarray = _SENTINEL
    changes: np.ndarray = _SENTINEL  # they override `base`; a checksum of 0 removes a page
    page_count: int = 0
    checksum_sum: int = 0  # modulo 2**32

    def get_checksum(self, number: int) -> int:
        """Return 0 if the page is absent."""
        for entries in (self.changes.data, self.base.data):
            entry = entries[bisect_left(entries, number << 32, 0, len(entries) - 1)]
            if entry >> 32 == number:
                return entry & _CHECKSUM_MASK
        return 0

    def get_checksums(self, numbers: np.ndarray) -> np.ndarray:
        """Like `get_checksum`, for int64 `numbers`."""
        keys = numbers << 32
        changed = self.changes[self.changes.searchsorted(keys)]
        entries = np.where(
            changed >> 32 == numbers, changed, self.base[self.base.searchsorted(keys)]
        )
        return (entries & _CHECKSUM_MASK) * (entries >> 32 == numbers)

    def list_entries(self) -> np.ndarray:
        entries = _override_entries(self.base, self.changes[:-1])[:-1]
        return entries[entries & _CHECKSUM_MASK != 0]

    def apply_changes(self, added: np.ndarray, removed: np.ndarray) -> PageChecksums:
        """Return a copy with the entries `added`, and without `removed`. Their pages differ."""
        updates = np.concatenate([added, removed & ~_CHECKSUM_MASK])
        updates.sort()
        result = PageChecksums(
            self.base,
            _override_entries(self.changes, updates),
            self.page_count + len(added) - len(removed),
            self.checksum_sum + int(added.sum()) - int(removed.sum()) & _CHECKSUM_MASK,
        )
        if len(result.changes) ** 2 <= _MERGE_FACTOR * max(len(self.base), 1024):
            return result
        return result._replace(base=np.append(result.list_entries(), _SENTINEL), changes=_SENTINEL)

    def replay_log(self, log: np.ndarray) -> PageChecksums:
        """Return a copy in which each occurrence of an entry in `log` has added or removed it."""
        if not len(log):
            return self
        entries, counts = np.unique(log, return_counts=True)
        entries = entries[counts % 2 == 1]
        is_removed = self.get_checksums(entries >> 32) == entries & _CHECKSUM_MASK
        remaining = self.apply_changes(NO_ENTRIES, entries[is_removed])
        return remaining.apply_changes(entries[~is_removed], NO_ENTRIES)
