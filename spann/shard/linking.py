"""Give the rows of a data file their neighbor lists, in bounded memory and short transactions."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from ..dense.neighbors.linking import encode_neighbors, find_neighbors
from ..dense.neighbors.selection import add_reverse_neighbors
from ..dense.search.calibration import SearcherFactory
from ..kernels.memory import round_up
from ..parallel import make_slices, open_progress_bar
from ..storage.rows import write_neighbors
from ..storage.store import WriteTransaction
from ..storage.version import IndexMetadata

_BYTES_PER_WINDOW_ROW = 1024  # twice its two rows of neighbors
_MAX_WINDOW_ROWS = 1 << 20
_MAX_BATCH_VALUES = 1 << 18  # in the vectors of its own rows
_BYTES_PER_VALUE = 2048  # each row brings up to 32 more, in several forms
_BATCHES_PER_COMMIT = 3


def link_rows(
    meta: IndexMetadata,
    open_searcher: SearcherFactory,
    begin_write: Callable[[], AbstractContextManager[WriteTransaction]],
    first_row: int,
    max_bytes: int,
    drop_pages: bool = False,
) -> None:
    """Rewrite the neighbor lists of the rows from `first_row` that were listed as of `meta`.

    A row links back only to rows of its own window, which is as large as `max_bytes` allows.
    `drop_pages` bounds the resident set.
    """
    layout, end_row = meta.layout, meta.listed_rows
    batch_values = min(max_bytes // _BYTES_PER_VALUE, _MAX_BATCH_VALUES)
    batch_rows = round_up(batch_values // layout.width + 1, layout.rows_per_block)
    window_rows = min(max_bytes // _BYTES_PER_WINDOW_ROW, _MAX_WINDOW_ROWS)
    window_rows = round_up(window_rows, batch_rows)
    with open_progress_bar("linking rows", 2 * (end_row - first_row)) as bar:
        for start in range(first_row, end_row, window_rows):
            choices = np.empty((min(window_rows, end_row - start), layout.neighbors), np.int64)
            for batch in make_slices(len(choices), batch_rows):
                with open_searcher() as (version, searcher):
                    span = slice(start + batch.start, start + batch.stop)
                    choices[batch] = find_neighbors(version, searcher, span)
                bar.update(batch.stop - batch.start)
            neighbors = add_reverse_neighbors(choices, start)
            for part in make_slices(len(neighbors), _BATCHES_PER_COMMIT * batch_rows):
                with open_searcher() as (_, searcher):
                    encoded = [
                        encode_neighbors(searcher, start + part.start + b.start, neighbors[part][b])
                        for b in make_slices(part.stop - part.start, batch_rows)
                    ]
                with begin_write() as txn:
                    write_neighbors(txn, start + part.start, np.concatenate(encoded))
                    if drop_pages:
                        txn.base.drop_mapped_pages()
                    txn.update_meta(relink_next=start + part.stop)
                    if start + part.stop == end_row:
                        txn.update_meta(linked_changes=meta.changes, relink_next=0)
                bar.update(part.stop - part.start)
