"""Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterator
from itertools import groupby, repeat
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.problems.formats.rows import ROW_LIMIT, Malformed, Repeats, Request, Row, too_large

_BATCH_ROWS = 8192
_BATCH_BYTES = 64 << 20


def columnar_rows(stream: IO[bytes], start: bytes, request: Request) -> Iterator[Row]:
    """Making Python objects is the slow part, so rows that repeat an earlier one are found before it."""
    request.unit = "row"
    repeats = Repeats()
    number = 0
    try:
        for batch in _batches(stream, start):
            used = request.layout(tuple(batch.schema.names)).compared
            digests = pl.DataFrame(batch.select(list(dict.fromkeys(used)))).hash_rows().to_list()
            offset = 0
            for fresh, run in groupby(digests, key=repeats.is_new):
                length = len(list(run))
                rows = _widened(batch.slice(offset, length)).to_pylist() if fresh else repeat(None, length)
                yield from enumerate(rows, number + offset + 1)
                offset += length
            number += batch.num_rows
    except (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError) as error:
        raise Malformed(f"this is not a readable Parquet or Arrow file: {error}") from error


def _batches(stream: IO[bytes], start: bytes) -> Iterator[Any]:
    if start.startswith(b"PAR1"):
        file = pq.ParquetFile(stream)
        first = 1
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            row_size = group.total_byte_size // max(1, group.num_rows) + 1
            if row_size > ROW_LIMIT.get():
                raise Malformed(too_large(), first, "row" if group.num_rows == 1 else "at or after row")
            yield from file.iter_batches(min(_BATCH_ROWS, _BATCH_BYTES // row_size), row_groups=[index])
            first += group.num_rows
    elif start.startswith(b"ARROW1"):
        file = pa.ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pa.ipc.open_stream(stream)


def _widened(batch: Any) -> Any:
    """By way of text, a float32's 0.1 stays 0.1 instead of becoming 0.10000000149."""
    for index, column in enumerate(batch.schema):
        if pa.types.is_float32(column.type):
            batch = batch.set_column(index, column.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
    return batch
