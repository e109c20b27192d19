"""Reads inputs from corpora as they are published or as spreadsheets save them, a record at a time.

`text.py` turns bytes into text, one module for each format turns that into records, and `columns.py` picks each
record's input. A folder is read as the paths of its images, each of which is decoded only when its batch is made.
"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from headwalk.data.conversations import CONVERSATION_FIELDS, OTHER_PARTS
from headwalk.data.files.columns import KNOWN_FIELDS, Field, normal
from headwalk.data.files.delimited import csv_records, csv_rows, first_lines, looks_like_a_table
from headwalk.data.files.json_records import json_records, looks_like_json
from headwalk.data.files.parquet import parquet_records
from headwalk.data.files.text import MAX_GAP, Text, opened, too_sparse
from headwalk.data.images import has_image_suffix
from headwalk.data.inputs import ROW_FIELDS
from headwalk.errors import FileError, warn

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_BINARY = {b"PK\x03\x04": "a zip or Excel file", b"%PDF": "a PDF", b"\xd0\xcf\x11\xe0": "an Office file"}
_NO_COLUMNS = "{} is read as plain text, which has no columns. Add --format csv or jsonl."
# What Windows and macOS leave beside images, apart from names that begin with a dot.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        # A link back to a folder that is being listed.
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from error
    for path in (folder / name for name in names if name[0] != "." and name.lower() not in _LITTER):
        yield from _files(path, (*above, real)) if path.is_dir() else [path]


def _image_files(folder: Path) -> list[Path]:
    """Those in its subfolders too, in the order of their paths."""
    files = list(_files(folder, ()))
    images = [path for path in files if has_image_suffix(path)]
    others = [str(path.relative_to(folder)) for path in files if not has_image_suffix(path)]
    shown = ", ".join([*others[:3], "..."] if len(others) > 3 else others)
    if not images:
        advice = f" It has {shown}; to read texts, name their file." if others else ""
        raise FileError(f"The folder {folder} holds no images.{advice}")
    if others:
        warn(f"Files in {folder} that are not named as images were left out ({len(others)}): {shown}")
    return images


def _format_of(stream: Any, path: Path, given: str | None) -> str | None:
    """None where neither the user nor the file's name says."""
    start = stream.peek(8)
    if kind := next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None):
        raise FileError(f"{path} is {kind}. Save it as text, CSV, JSON Lines or Parquet.")
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    name = Path(path.name.lower())
    return given or _FORMATS.get((Path(name.stem) if name.suffix in _COMPRESSED else name).suffix)


def read_records(
    path: Path, known: tuple[str, ...], *, format: str | None, encoding: str | None, quotes: bool | None
) -> Iterator[tuple[str, list[tuple[str, Any]] | None]]:
    """Each record's place, and its fields' names and values. One of the `known` names marks a table's header.

    If "text" is among them, each line of plain text is a record with that one field.
    """
    with opened(path) as stream:
        format = _format_of(stream, path, format)
        if format == "parquet":
            yield from ((place, list(record.items())) for place, record in parquet_records(stream, path))
            return
        text = Text(stream, path, encoding)
        if format == "csv":
            records: Iterator[tuple[str, Any]] = csv_rows(text.lines(), path, known, quotes)
        elif format == "jsonl":
            values = json_records(text.pieces(), path, None, known)
            records = ((place, list(v.items()) if isinstance(v, dict) else None) for place, v in values)
        elif "text" in known:
            lines = _plain_lines(text.lines(), path, is_known=format == "text")
            records = (("as plain text", [("text", line)]) for _, line in lines)
        else:
            raise FileError(_NO_COLUMNS.format(path))
        for record in records:
            text.found_input()
            yield record


def read_inputs(
    path: Path,
    *,
    format: str | None = None,
    column: str | None = None,
    encoding: str | None = None,
    quotes: bool | None = None,
) -> Iterator[Any]:
    """Strings, token ids, packed rows, conversations or paths of images. `-` is stdin.

    An empty record is "", so that later ones keep their numbers. A blank line is no record.
    """
    is_folder = str(path) != "-" and path.is_dir()
    if is_folder or (format is None and has_image_suffix(path)):
        if format or column or encoding or quotes is not None:
            raise FileError(
                f"{path} is read as images, so --format, --column, --encoding and --quotes do not apply."
            )
        if not path.exists():
            raise FileError(f"Cannot read {path}: No such file or directory.")
        yield from _image_files(path) if is_folder else [path]
        return
    count = empty = 0
    for count, value in enumerate(_values(path, format, column, encoding, quotes), 1):
        # Editors add and remove trailing space unseen. Leading space is kept: tokenizers treat it as part of a word.
        if isinstance(value, str):
            value = value.rstrip()
        if value:
            yield from repeat("", empty)
            yield value
            empty = 0
            continue
        empty += 1
        if empty > MAX_GAP:
            raise too_sparse(path, f"record {count - MAX_GAP}")
    if count == empty:
        raise FileError(f"{path} holds no inputs.")
    yield from repeat("", empty)


def _values(
    path: Path, format: str | None, column: str | None, encoding: str | None, quotes: bool | None
) -> Iterator[Any]:
    field = Field(path, column)
    with opened(path) as stream:
        format = _format_of(stream, path, format)
        if format == "parquet":
            for place, record in parquet_records(stream, path, partial(_needed, field, column is None)):
                yield field.value(record, place)
            return
        text = Text(stream, path, encoding)
        if format == "jsonl":
            records = json_records(text.pieces(), path, column, KNOWN_FIELDS)
        elif format == "csv":
            records = csv_records(text.lines(), path, column, quotes)
        elif column is None:
            records = _plain_lines(text.lines(), path, is_known=format == "text")
        else:
            raise FileError(_NO_COLUMNS.format(path))
        for place, record in records:
            if value := field.value(record, place):
                text.found_input()
            yield value


def _needed(field: Field, may_have_rival: bool, names: list[str]) -> list[str]:
    """The columns to read, since others may be large."""
    chosen = field.among(names, "row 1")
    rivals = (*CONVERSATION_FIELDS, *OTHER_PARTS.get(normal(chosen), ())) if may_have_rival else ()
    others = (*ROW_FIELDS[1:], "tools", "completion", *rivals)
    return [name for name in names if name == chosen or normal(name) in others]


def _plain_lines(lines: Iterator[str], path: Path, is_known: bool) -> Iterator[tuple[str, Any]]:
    start = [] if is_known else first_lines(lines)
    for looks_like, kind, format in (
        (looks_like_json, "JSON", "jsonl"),
        (looks_like_a_table, "a table", "csv"),
    ):
        if looks_like(start):
            raise FileError(
                f"{path} looks like {kind}, but its name does not say so. Pass --format {format}, or --format text "
                "if each line is an input as it stands."
            )
    return (("", line) for line in chain(start, lines) if line.strip())
