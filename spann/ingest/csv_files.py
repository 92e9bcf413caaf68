"""Stream the rows of a CSV file as text, in the dialect in which the whole file parses."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import InvalidInputError
from .text import normalize_name, open_text

_MAX_COLUMNS, _MAX_ROW_CHARACTERS = 4096, 64 << 20
_HEADER_SCAN_ROWS, _MAX_HEADER_CHARACTERS = 50, 1 << 20
_DELIMITERS, _NO_DELIMITER = "\t;|,", "\x1f"
_BACKSLASH = re.compile(r'(\\["\\])|\\')


class _Dialect(NamedTuple):
    delimiter: str
    has_padding: bool = False
    """Whether spaces follow each delimiter."""
    has_backslash_escapes: bool = False
    has_quoting: bool = True


class _Layout(NamedTuple):
    dialect: _Dialect
    row_count: int
    """The number of non-empty rows below the header."""


class _MalformedRowError(InvalidInputError):
    """A row does not parse in one dialect, although it may in another."""

    def __init__(self, path: Path, row_number: int, cause: str) -> None:
        super().__init__(f"row {row_number} of {path} {cause}")
        self.row_number = row_number


class _OversizedRowError(_MalformedRowError):
    """A row is too long, unless its quotes are literal text."""


def _read_rows(
    path: Path, dialect: _Dialect, is_header_scan: bool = False
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the number, the cells and the source lines of each non-empty row."""
    lines: list[str] = []
    number, size = 1, 0
    max_size = _MAX_HEADER_CHARACTERS if is_header_scan else _MAX_ROW_CHARACTERS

    def read_lines() -> Iterator[str]:
        nonlocal size
        terminator = None
        while line := file.readline(max_size + 1):
            if (size := size + len(line)) > max_size:
                cause = f"is longer than {max_size >> 20} MiB, or has an unclosed quote"
                raise _OversizedRowError(path, number, cause)
            # Within a cell, only the file's own line terminator becomes "\n".
            terminator = terminator or line[len(line.rstrip("\r\n")) :]
            if terminator and line.endswith(terminator):
                line = line.removesuffix(terminator) + "\n"
            if dialect.has_backslash_escapes:  # `csv` would drop the backslash of "C:\data"
                line = _BACKSLASH.sub(lambda match: match[1] or r"\\", line)
            lines.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_CHARACTERS))
    reader = csv.reader(
        read_lines(),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.has_padding,
        escapechar="\\" if dialect.has_backslash_escapes else None,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        strict=not is_header_scan,
    )
    with open_text(path, newline="") as file:
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield number, cells, lines
                number, size, lines = number + 1, 0, []
        except csv.Error as error:
            cause = f"is malformed ({error}) in {lines[0][:80]!r}; double each quote in a cell"
            if "end of data" in str(error):
                cause = "opens a quote that never closes"
            raise _MalformedRowError(path, number, cause) from None


def _read_first_rows(path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the numbers and cells of the rows that may be the header, if split at `delimiter`."""
    rows: list[tuple[int, list[str]]] = []
    try:
        for number, cells, _ in _read_rows(path, _Dialect(delimiter), is_header_scan=True):
            rows.append((number, cells))
            if len(rows) == _HEADER_SCAN_ROWS:
                break
    except _MalformedRowError:
        if not rows and delimiter == _NO_DELIMITER:
            raise
    return rows


def _is_quoted(cell: str, lines: list[str]) -> bool:
    """Return whether `cell` follows a quote in `lines`, which `csv` does not report."""
    return '"' + re.split(r'["\\]', cell, maxsplit=1)[0] in "".join(lines)


class CsvReader:
    """Reads (location, row) pairs. The header is the first row with all `required_columns`.

    Whitespace around a cell is dropped, unless it is quoted or in one of `verbatim_columns`.
    """

    def __init__(
        self,
        path: Path,
        required_columns: Sequence[str] = (),
        verbatim_columns: Collection[str] = (),
    ) -> None:
        self.path, self._required_columns = path, required_columns
        self._verbatim_columns = set(map(normalize_name, verbatim_columns))
        self.delimiter, self._header_row, self._header = self._find_header()

    def _find_header(self) -> tuple[str, int, list[str]]:
        """Return the delimiter, and the row number and cells of the header, if one is required."""
        first_rows = {d: _read_first_rows(self.path, d) for d in _DELIMITERS + _NO_DELIMITER}
        if not first_rows[_NO_DELIMITER]:
            raise InvalidInputError(f"{self.path} is empty")
        if not self._required_columns:
            split_counts = {
                delimiter: sum(len(cells) > 1 for _, cells in first_rows[delimiter])
                for delimiter in _DELIMITERS
            }
            return max(split_counts, key=split_counts.__getitem__), 0, []
        required_names = set(map(normalize_name, self._required_columns))
        headers: list[tuple[str, int, list[str]]] = []
        for delimiter, rows in reversed(first_rows.items()):
            matches = (
                (delimiter, number, cells)
                for number, cells in rows
                if required_names
                <= {normalize_name(_strip_name(name)) for name in _strip_names(cells)}
            )
            headers += islice(matches, 1)
        if headers:  # a single column of prose needs no quoting, so the first row decides
            return min(headers, key=lambda header: (header[1], -sum(map(bool, header[2]))))
        candidates = (cells for rows in first_rows.values() for _, cells in rows[:3])
        widest = max((list(filter(None, map(_strip_name, row))) for row in candidates), key=len)
        raise InvalidInputError(
            f"{self.path}: expected a header with {' and '.join(map(repr, self._required_columns))}"
            f", found {widest!r:.200}; options such as --text, --file and --id name the columns"
        )

    @cached_property
    def _layout(self) -> _Layout:
        """Parse the whole file in each dialect, from the standard one on, until one fits."""
        has_padding = len(self._header) > 1 and all(n.startswith(" ") for n in self._header[1:])
        standard = _Dialect(self.delimiter, has_padding)
        escaped = standard._replace(has_backslash_escapes=True)
        layouts, errors = [], []
        for dialect in dict.fromkeys([standard, standard._replace(has_padding=True), escaped]):
            try:
                layouts.append(_Layout(dialect, self._check_rows(dialect)))
                break
            except _MalformedRowError as error:
                errors.append(error)
                if isinstance(error, _OversizedRowError):
                    break
        # Many tab-separated files have no quoting. Read with it, a quote would join rows.
        if self.delimiter == "\t":
            with suppress(_MalformedRowError):
                unquoted = _Dialect("\t", has_quoting=False)
                layouts.append(_Layout(unquoted, self._check_rows(unquoted)))
        if not layouts:
            raise max(errors, key=lambda error: error.row_number)
        return max(layouts, key=lambda layout: layout.row_count)

    def _check_rows(self, dialect: _Dialect) -> int:
        """Return the number of data rows, after checking that each fits the header."""
        row_count, width = 0, None
        for number, cells, _ in _read_rows(self.path, dialect):
            if number == self._header_row:
                width = max(n for n, name in enumerate(cells, 1) if name.strip())
            elif number > self._header_row:
                row_count += 1
                if width and any(map(str.strip, cells[width:])):
                    hint = "quote any cell that contains the delimiter"
                    cause = f"has more cells than the header's {width}; {hint}"
                    raise _MalformedRowError(self.path, number, cause)
                if not dialect.has_quoting and len(cells) < (width or 2):
                    raise _MalformedRowError(self.path, number, "has too few cells")
        return row_count

    @cached_property
    def _column_names(self) -> list[str]:
        rows = _read_rows(self.path, self._layout.dialect)
        names = next((_strip_names(cells) for n, cells, _ in rows if n == self._header_row), [])
        for name, count in Counter(map(normalize_name, names)).items():
            if count > 1:
                raise InvalidInputError(f"{self.path} has two columns named {name!r}")
        if len(names) > _MAX_COLUMNS:
            raise InvalidInputError(f"{self.path}: expected at most {_MAX_COLUMNS:,} columns")
        return names

    def count_rows(self) -> int:
        return self._layout.row_count

    def read_cells(self) -> Iterator[tuple[str, list[str]]]:
        """Yield (location, cells) for every non-empty row, including the header."""
        for number, cells, _ in _read_rows(self.path, self._layout.dialect):
            yield f"row {number} of {self.path}", list(map(str.strip, cells))

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        names, empty_row = self._column_names, dict.fromkeys(self._column_names, "")
        verbatim_names = {name for name in names if normalize_name(name) in self._verbatim_columns}
        for number, cells, lines in _read_rows(self.path, self._layout.dialect):
            if number > self._header_row:
                row = empty_row.copy()
                for name, cell in zip(names, cells, strict=False):
                    text = cell if name in verbatim_names else cell.strip()
                    row[name] = text if text == cell or not _is_quoted(cell, lines) else cell
                yield f"row {number} of {self.path}", row


def _strip_name(cell: str) -> str:
    """Remove whitespace, and the quotes that `csv` keeps when a space precedes them."""
    return cell.strip().strip('"')


def _strip_names(cells: list[str]) -> list[str]:
    """Return the column names of a header row. A column with no name gets its number."""
    width = max(number for number, name in enumerate(cells, 1) if name.strip())
    return [name.strip() or f"column{number}" for number, name in enumerate(cells[:width], 1)]
