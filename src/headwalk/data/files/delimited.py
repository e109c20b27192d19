"""The cells of a CSV or TSV file, with its title rows, stray quotes and repeated headers.

The first lines are split by each usual delimiter, and the one under which a header shows is taken. The csv module then
splits the rows. A row that it would silently misread, as it does after a stray quote, is kept as typed or refused.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from headwalk.data.files.columns import KNOWN_FIELDS, choose, normal
from headwalk.data.files.text import MAX_RECORD_CHARACTERS
from headwalk.errors import FileError

MAX_CELLS = 2**16
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_HEADER_SEARCH_CHARACTERS = 2**20
_BARE_NAME = re.compile(r"[^\W\d][\w.-]*|")
_QUOTED = r' *"(?:[^"]++|"")*+" *'
_NOTE = re.compile(r"[#`]|(?!Unnamed)[^:]+: ")
_AS_TYPED = "If quotes in this file are just part of the text, pass --no-quotes."


class _Row(NamedTuple):
    line: int
    cells: list[str]
    # Whether a quote that opens a cell was taken as text, since it does not close that cell.
    is_as_typed: bool = False
    is_quoted: bool = False


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def first_lines(lines: Iterator[str]) -> list[str]:
    """Takes those among which a header is sought."""
    start = []
    size = 0
    for line in lines:
        start.append(line)
        size += len(line)
        if len(start) == _HEADER_SEARCH_LINES or size > _HEADER_SEARCH_CHARACTERS:
            break
    return start


def _rows(lines: Iterable[str], delimiter: str, quotes: bool | None, path: Path) -> Iterator[_Row]:
    held: list[str] = []
    first = 1
    between = re.escape(delimiter)
    cell = re.compile(rf"(?:^|{between})(?:({_QUOTED})(?={between}|$)|([^{between}]*))")
    # Most who write tabs between cells do not quote them.
    is_tabbed = delimiter == "\t" or ".tsv" in path.name.lower()

    def feed() -> Iterator[str]:
        for line in lines:
            held.append(line)
            yield line + "\n"
        if held:
            raise FileError(f"{path}, line {first}: a quote is never closed. {_AS_TYPED}")

    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, quoting=quoting):
        if len(cells) > MAX_CELLS:
            raise FileError(
                f"{path}, line {first}: {len(cells):,} cells, past the limit of {MAX_CELLS:,} in a row."
            )
        text = "\n".join(held)
        row = _Row(first, cells, is_quoted=held[0].startswith('"'))
        if quotes is not False and '"' in text:
            # The csv module drops a quote that opens a cell, even if text follows the one that closes it.
            parts = cell.findall(text)
            is_stray = any(plain.lstrip(" ").startswith('"') for _, plain in parts)
            are_rows = (
                quotes is None and is_tabbed and {line.count(delimiter) for line in held} == {len(cells) - 1}
            )
            if len(held) > 1 and (is_stray or are_rows):
                other_way = "" if is_stray else " If they are one row, pass --quotes."
                raise FileError(
                    f"{path}, line {first}: a quote opens here and closes on line {first + len(held) - 1}, which "
                    f"would make these lines one row. {_AS_TYPED}{other_way}"
                )
            if is_stray:
                typed = [plain or quoted.strip()[1:-1].replace('""', '"') for quoted, plain in parts]
                row = _Row(first, typed, True)
        first += len(held)
        held.clear()
        yield row


def _first_rows(start: list[str], delimiter: str, quotes: bool | None, path: Path) -> list[_Row]:
    rows: list[_Row] = []
    # These lines may end inside a cell, and under a wrong delimiter anything may seem amiss.
    with suppress(FileError):
        rows.extend(_rows(start, delimiter, quotes, path))
    return rows


def _could_head(above: _Row, row: _Row) -> bool:
    if not _filled(above) or _NOTE.match(above.cells[0]):
        return False
    # pandas leaves the first name blank.
    return _filled(above) >= _filled(row) or (
        len(above.cells) == len(row.cells) and bool(above.cells[-1].strip())
    )


def _header(rows: list[_Row], column: str | None, known: tuple[str, ...]) -> _Row | None:
    """Titles and notes may stand above it. A row under one that could be a header is data, whatever words it holds."""
    for number, row in enumerate(rows):
        is_a_number = column is not None and column.isdigit() and 0 < int(column) <= len(row.cells)
        if choose(row.cells, column, known) is None or (is_a_number and not "".join(row.cells).isdigit()):
            continue
        is_set_off = (
            number and not _filled(rows[number - 1]) and all(map(_filled, rows[number + 1 : number + 2]))
        )
        return row if is_set_off or not any(_could_head(other, row) for other in rows[:number]) else None
    return None


def _layout(
    start: list[str], column: str | None, known: tuple[str, ...], quotes: bool | None, path: Path
) -> tuple[str, _Row | None, list[str]]:
    """The delimiter, the header if there is one, and the first row's cells. A hint of the delimiter leaves `start`."""
    delimiters = _DELIMITERS
    if start and (hint := re.fullmatch(r'"?sep=([^"])"?', start[0])):
        start[0] = ""
        delimiters = hint[1]
    rows = {delimiter: _first_rows(start, delimiter, quotes, path) for delimiter in delimiters}
    headers = [
        (delimiter, header) for delimiter in rows if (header := _header(rows[delimiter], column, known))
    ]
    if headers:
        delimiter, header = min(headers, key=lambda found: (found[1].line, -len(found[1].cells)))
        return delimiter, header, header.cells
    for delimiter in delimiters:
        if not rows[delimiter] and start and start[0].count(delimiter) > MAX_CELLS:
            # What stopped the very first row is the cause, rather than a lack of a header.
            next(_rows(start, delimiter, quotes, path))
    firsts = {
        delimiter: next((row.cells for row in rows[delimiter] if _filled(row)), []) for delimiter in rows
    }
    delimiter = max(firsts, key=lambda delimiter: len(firsts[delimiter]))
    names = firsts[delimiter] or next(([line] for line in start if line.strip(delimiters + " ")), [])
    return delimiter, None, names


def looks_like_a_table(start: list[str]) -> bool:
    """Whether most of a file's first lines have as many cells as a header, or have the same number of tabs."""
    lines = [line.strip() for line in start if line.strip()]
    if len(lines) > 1 and normal(lines[0].strip('"')) in KNOWN_FIELDS:
        return True
    ((tabs, count),) = Counter(line.count("\t") for line in lines or [""]).most_common(1)
    if tabs and count > max(1, len(lines) / 2):
        return True
    for delimiter in _DELIMITERS:
        rows = [row for row in _first_rows(start, delimiter, None, Path()) if _filled(row)]
        header = _header(rows, None, KNOWN_FIELDS)
        # Prose has a space after each comma.
        if header is None and rows and f"{delimiter} " not in lines[0]:
            header = rows[0] if all(map(_BARE_NAME.fullmatch, rows[0].cells)) else None
        if header is not None and len(header.cells) > 1 and header.cells[-1]:
            fits = [len(row.cells) == len(header.cells) for row in rows if row.line > header.line]
            if sum(fits) > len(fits) / 2:
                return True
    return False


def csv_records(
    lines: Iterator[str], path: Path, column: str | None, quotes: bool | None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by name. With no header, the cell that `column` numbers has that name."""
    start = first_lines(lines)
    delimiter, header, names = _layout(start, column, KNOWN_FIELDS, quotes, path)
    if header is not None:
        index = choose(names, column, KNOWN_FIELDS) or 0
        if [normal(name) for name in names].count(normal(names[index])) > 1:
            raise FileError(f"{path} has two columns named {names[index]!r}. Rename one.")
    elif not names:
        return
    elif column is None or not column.isdigit() or not 1 <= int(column) <= len(names):
        advice = " Pass --column with a name, or with a number (from 1) if the file has no header."
        raise _no_column(path, repr(column or "text"), names, advice)
    else:
        index = int(column) - 1
    for row in _data_rows(chain(start, lines), delimiter, header, names, index, quotes, path):
        cells = [cell.strip() for cell in row.cells]
        named = {str(column): cells[index]} if header is None else dict(zip(names, cells, strict=False))
        yield f"line {row.line}", named


def csv_rows(
    lines: Iterator[str], path: Path, known: tuple[str, ...], quotes: bool | None
) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Whole rows, under a header that holds one of the `known` names."""
    start = first_lines(lines)
    delimiter, header, names = _layout(start, None, known, quotes, path)
    if header is None and names:
        raise _no_column(path, " or ".join(map(repr, known)), names)
    for row in _data_rows(chain(start, lines), delimiter, header, names, _width(names) - 1, quotes, path):
        yield f"line {row.line}", list(zip(names, chain(map(str.strip, row.cells), repeat("")), strict=False))


def _width(names: list[str]) -> int:
    """Up to the last column that has a name."""
    return max((number for number, name in enumerate(names, 1) if name.strip()), default=0)


def _no_column(path: Path, wanted: str, names: list[str], advice: str = "") -> FileError:
    shown = [name[:30] for name in names[:20]]
    return FileError(f"{path} has no {wanted} column; its first row is {shown}.{advice}")


def _data_rows(
    lines: Iterable[str],
    delimiter: str,
    header: _Row | None,
    names: list[str],
    needed: int,
    quotes: bool | None,
    path: Path,
) -> Iterator[_Row]:
    """A row may leave out its last cells, if a delimiter shows that the cell at index `needed` is whole."""
    fewest = min(needed + 2, max(_width(names), needed + 1))
    # With one column there is no delimiter, and a comma in unquoted text is just a comma.
    for row in _rows(lines, delimiter if len(names) > 1 else "\0", quotes, path):
        # pandas writes an empty cell that is alone in its row as two quotes.
        is_blank = not _filled(row) and not (len(names) == 1 and row.is_quoted)
        # A table that was pasted from Markdown ends in a fence.
        if (
            is_blank
            or row.cells == ["```"]
            or (header is not None and (row.line <= header.line or row.cells == names))
        ):
            continue
        found = f"{path}, line {row.line}: {len(row.cells)} cells where the first row has {len(names)}."
        if "".join(row.cells[len(names) :]).strip() or (row.is_as_typed and len(row.cells) != len(names)):
            raise FileError(
                f"{found} Put text that holds {delimiter!r} in double quotes, and write each quote inside it twice."
            )
        if len(row.cells) < fewest:
            raise FileError(
                f"{found} The file may be cut short, or a text that holds a line break may lack its quotes. If the "
                f"cells are just empty, add the missing {delimiter!r}."
            )
        yield row
