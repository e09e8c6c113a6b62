"""Rows of a Parquet file."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet

from hintrl.data import limits
from hintrl.errors import HintRLError, first_line

BATCH_ROWS = 64  # so that a file which unpacks without limit is refused early


def parquet_rows(data: bytes, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    limit, size, count = limits.unpacked_limit(len(data)), 0, 0
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        stated = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        limits.check_unpacked(stated, limit, source)
        for batch in file.iter_batches(batch_size=BATCH_ROWS):
            size += (batch_bytes := batch.nbytes)  # a repeated value is stored once, so the stated size is not enough
            limits.check_unpacked(size, limit, source)
            for index, row in enumerate(_values(batch.to_struct_array())):
                count += 1
                if batch_bytes > limits.MAX_ROW_BYTES:
                    limits.check_row_size(batch.slice(index, 1).nbytes, f"{source}, row {count}")
                yield f"row {count}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise HintRLError(f"{source}, after row {count}: the Parquet file is damaged ({first_line(error)}).") from error


def _values(array: Any) -> list[Any]:
    """What `to_pylist` gives, but built a column at a time, which is many times as fast on chat messages."""
    kind = array.type
    if not array.null_count and pyarrow.types.is_struct(kind) and kind.num_fields:
        names = [field.name for field in kind]
        return [dict(zip(names, row, strict=True)) for row in zip(*map(_values, array.flatten()), strict=True)]
    if not array.null_count and pyarrow.types.is_list(kind):
        items, offsets = _values(array.flatten()), array.offsets.to_numpy()
        return [items[start:end] for start, end in itertools.pairwise((offsets - offsets[0]).tolist())]
    return array.to_numpy(zero_copy_only=False).tolist() if pyarrow.types.is_string(kind) else array.to_pylist()
