"""Reads inputs from text, JSON Lines and CSV files, as editors and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headwalk.errors import FileError, warn
from headwalk.inputs.items import TEXT_FIELDS

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a zip or Excel file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
    b"\xd0\xcf\x11\xe0": "an Office file",
}
_HEADER_SEARCH_ROWS = 30


def read_inputs(
    path: Path, *, format: str | None = None, column: str | None = None, encoding: str | None = None
) -> list[Any]:
    """The file's non-empty inputs: strings, or for JSON also lists of token ids. `-` is standard input."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    format = format or _FORMATS.get(suffix, "text")
    text = _decode(_read_bytes(path), path, encoding)
    if format == "text":
        if column is not None:
            raise FileError(f"{path} is read as plain text, which has no columns. Add --format csv or jsonl.")
        values: list[Any] = list(text.split("\n"))
    else:
        values = list((_json_values if format == "jsonl" else _csv_values)(text, path, column))
    # Editors add and remove trailing space unseen. Leading space is kept: tokenizers treat it as part of a word.
    inputs = [value.rstrip() if isinstance(value, str) else value for value in values]
    if format != "text" and (empty := sum(not value for value in inputs)) and any(inputs):
        warn(f"{empty} records of {path} have no text and were left out.")
    if not any(inputs):
        raise FileError(f"{path} holds no inputs.")
    return [value for value in inputs if value]


def _read_bytes(path: Path) -> bytes:
    try:
        raw = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError) as error:
        raise FileError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _decode(raw: bytes, path: Path, encoding: str | None) -> str:
    for magic, kind in _BINARY.items():
        if raw.startswith(magic):
            raise FileError(f"{path} is {kind}. Save it as text, CSV or JSON Lines.")
    chosen = encoding or next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if chosen is None and raw.count(0) > len(raw) // 4:
        chosen = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    try:
        text = raw.decode(chosen or "utf-8")
    except LookupError:
        raise FileError(f"{encoding!r} is not an encoding that Python knows.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        # Valid UTF-8 beside the bad bytes means damage, not an older encoding.
        if chosen or not raw.decode("utf-8", errors="ignore").isascii():
            raise FileError(
                f"{path}, line {line}: not valid {chosen or 'UTF-8'}. Pass --encoding, or save it again."
            ) from None
        warn(
            f"{path} is not UTF-8 (line {line}), so it was read as Windows-1252. Pass --encoding if it is not."
        )
        return _decode(raw, path, "cp1252")
    if "\0" in text:
        raise FileError(f"{path} is not a text file: it has NUL characters.")
    # Joined files carry a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).rstrip("\x1a")


def _normal(name: str) -> str:
    return name.strip().strip("'").casefold()


def _choose(names: list[str], column: str | None, known: tuple[str, ...]) -> int | None:
    if column in names:
        return names.index(column)
    normal = [_normal(name) for name in names]
    return next(
        (normal.index(name) for name in (known if column is None else [_normal(column)]) if name in normal),
        None,
    )


def _json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Values in a row: one to a line, spread over several, or all in one array."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    position, line = 0, 1
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise FileError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise FileError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        is_array = isinstance(value, list) and not _is_id_list(value)
        yield from ((line, record) for record in (value if is_array else [value]))
        line += text.count("\n", start, position)


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _json_values(text: str, path: Path, column: str | None) -> Iterator[Any]:
    for line, record in _json_records(text, path):
        value = record
        if isinstance(record, dict):
            index = _choose(list(record), column, (*TEXT_FIELDS, "input_ids"))
            if index is None:
                raise FileError(
                    f"{path}, line {line}: no {column or 'text'!r} field among {list(record)}. Pass --column."
                )
            column = list(record)[index]
            value = record[column]
            mask: Any = record.get("attention_mask")
            if _is_id_list(value) and _is_id_list(mask) and len(mask) == len(value):
                value = [token for token, real in zip(value, mask, strict=True) if real]
        if not (value is None or isinstance(value, str) or _is_id_list(value)):
            raise FileError(
                f"{path}, line {line}: expected text or a list of token ids, found {str(value)[:40]}."
            )
        yield value


def _csv_rows(text: str, delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _find_header(text: str, delimiters: str, column: str | None) -> tuple[str, int, list[str]] | None:
    """The delimiter, row number and cells of the header. Titles and notes may stand above it."""
    found = []
    for delimiter in delimiters:
        for number, row in zip(range(_HEADER_SEARCH_ROWS), _csv_rows(text, delimiter), strict=False):
            if _choose(row, column, TEXT_FIELDS) is not None:
                found.append((delimiter, number, row))
                break
    return min(found, key=lambda header: (header[1], -len(header[2])), default=None)


def _csv_values(text: str, path: Path, column: str | None) -> Iterator[str]:
    hint = re.match(r'"?sep=(.)"?\n', text)
    delimiters, text = (hint[1], "\n" + text[hint.end() :]) if hint else (",;\t|", text)
    header = _find_header(text, delimiters, column)
    if header is not None:
        delimiter, skip, names = header
        index = _choose(names, column, TEXT_FIELDS) or 0
        if [_normal(name) for name in names].count(_normal(names[index])) > 1:
            raise FileError(f"{path} has two columns named {names[index]!r}. Rename one.")
    else:
        first_rows: dict[str, list[str]] = {
            d: next((row for row in _csv_rows(text, d) if any(row)), []) for d in delimiters
        }
        delimiter = max(first_rows, key=lambda d: len(first_rows[d]))
        names, skip = first_rows[delimiter], -1
        if not names:
            return
        if column is None or not column.isdigit() or not 1 <= int(column) <= len(names):
            raise FileError(
                f"{path} has no {column or 'text'!r} column; its first row is {[n[:30] for n in names]}. "
                "Pass --column with a name, or with a number (from 1) if the file has no header."
            )
        index = int(column) - 1
    if text.count('"') % 2 and _ends_inside_quotes(text, delimiter):
        raise FileError(f"{path} has a quote that is never closed, so its rows cannot be told apart.")
    # With one column there is no delimiter, and a comma in unquoted text is just a comma.
    rows = _csv_rows(text, delimiter if len(names) > 1 else "\0")
    for number, row in enumerate(rows):
        if number <= skip or not "".join(row).strip() or (header is not None and row == names):
            continue
        if "".join(row[len(names) :]).strip():
            raise FileError(
                f"{path}, line {rows.line_num}: {len(row)} cells where the first row has {len(names)}. "
                f"Put text that holds {delimiter!r} in double quotes."
            )
        yield row[index].strip() if index < len(row) else ""


def _ends_inside_quotes(text: str, delimiter: str) -> bool:
    *_, last = _csv_rows(text + "\n\0", delimiter)
    return last != ["\0"]
