"""Writes rows that were read, with new columns."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hintrl.data.columns import normal_name
from hintrl.errors import HintRLError, first_line
from hintrl.support import storage

FORMAT_COLUMN, FORMAT = "hintrl_format", 1


def check_target(out: storage.Path, may_exist: bool = False) -> None:
    if out.suffix not in (".jsonl", ".parquet"):
        raise HintRLError(f"{out} must end in .jsonl or .parquet.")
    make_room_for(out, may_exist)


def make_room_for(out: storage.Path, may_exist: bool = False) -> None:
    """Makes the folder of a file that is to be written, and refuses one that would be overwritten."""
    if out.exists() and not may_exist:
        raise HintRLError(f"{out} exists. Choose another name, so that nothing is overwritten.")
    out.parent.mkdir(parents=True, exist_ok=True)


def with_columns(row: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """A new column replaces an old one of its name, however that was spelt."""
    kept = {name: value for name, value in row.items() if normal_name(name) not in columns}
    return {**kept, **columns, FORMAT_COLUMN: FORMAT}


def as_file(out: storage.Path, rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The rows in the format that the name of `out` asks for."""
    if out.suffix == ".parquet":
        return _as_parquet(rows)
    return storage.as_bytes("".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))


def check_rows(out: storage.Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Refuses rows that `out` cannot hold, before any work is spent on them."""
    if out.suffix == ".parquet":
        _as_parquet(rows)


def _as_parquet(rows: Sequence[Mapping[str, Any]]) -> bytes:
    import pyarrow.parquet

    names, sink = dict.fromkeys(name for row in rows for name in row), io.BytesIO()
    try:
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), sink)
    except pyarrow.ArrowException as error:
        raise HintRLError(f"The rows do not fit Parquet's fixed types ({first_line(error)}). Use .jsonl.") from error
    return sink.getvalue()
