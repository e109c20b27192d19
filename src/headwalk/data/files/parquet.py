"""The rows of a Parquet file. A few hundred bytes of one can stand for gigabytes, so sizes are checked first."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from headwalk.data.files.text import MAX_RECORD_CHARACTERS, too_long
from headwalk.errors import FileError

MAX_EXPANSION = 1000
_BATCH_SIZE = 2**22
# A column this small may hold one long string many times over. A larger one is slow to read as a dictionary.
_SMALL_COLUMN_BYTES = 2**18


def _size(array: Any) -> int:
    """In characters or numbers, once its repeats are written out."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.StructArray):
        return sum(map(_size, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _size(array.flatten())
    values = array.dictionary if isinstance(array, pa.DictionaryArray) else array
    if not isinstance(values, pa.StringArray | pa.LargeStringArray):
        return len(array)
    lengths = pc.utf8_length(values)
    return pc.sum(lengths if values is array else lengths.take(array.indices)).as_py() or 0


def _records(batch: Any, first: int, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if max(map(_size, batch.columns), default=0) <= MAX_RECORD_CHARACTERS:
        yield from ((f"row {number}", record) for number, record in enumerate(batch.to_pylist(), first))
    elif len(batch) == 1:
        raise too_long(path, f"row {first}")
    else:
        half = len(batch) // 2
        yield from _records(batch[:half], first, path)
        yield from _records(batch[half:], first + half, path)


def parquet_records(
    stream: Any, path: Path, wanted: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and those of its fields that `wanted` picks from their names."""
    from pyarrow.parquet import ParquetFile

    with ExitStack() as stack:
        if not (isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable()):
            # Parquet keeps its index at the end, so a pipe or a compressed file goes to disk first.
            spooled = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, spooled)
            stream = spooled
        whole = ParquetFile(stream)
        columns = wanted(whole.schema_arrow.names)
        first = 1
        for number in range(whole.num_row_groups):
            group = whole.metadata.row_group(number)
            chunks = [
                chunk
                for chunk in map(group.column, range(group.num_columns))
                if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
            ]
            stored = sum(chunk.total_compressed_size for chunk in chunks)
            size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
            if size > max(MAX_RECORD_CHARACTERS, MAX_EXPANSION * stored):
                raise FileError(
                    f"{path}, row {first}: {stored:,} bytes expand to {size:,}, past the limit of {MAX_EXPANSION:,} "
                    "times their size. If that is real data, save it as JSON Lines."
                )
            small = [c.path_in_schema for c in chunks if c.total_compressed_size <= _SMALL_COLUMN_BYTES]
            file = ParquetFile(
                stream, metadata=whole.metadata, read_dictionary=small, buffer_size=2**20, pre_buffer=False
            )
            rows = min(256, max(1, _BATCH_SIZE * group.num_rows // max(1, size)))
            for batch in file.iter_batches(rows, [number], columns, use_threads=False):
                yield from _records(batch, first, path)
                first += len(batch)
