"""Read a table file without building an index."""

from spann.ingest.entries import Columns, TableReader


def read_table(path, content=None, **columns):
    """Write `content` to `path`, if given, and return each row's id, content and payload."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [entry[1:] for entry in TableReader([path], Columns(**columns or {"text": "body"}))]
