"""Limits on data files. Real data is far below them; past them, a file is refused before it fills the memory."""

import zlib
from typing import Any

from hintrl.errors import HintRLError
from hintrl.support.nesting import MAX_DEPTH, is_too_deep

MIB = 2**20
MAX_ROW_BYTES = 256 * MIB
MAX_GENERATED = 100_000  # problems that a generator gives at once
MAX_UNPACKED_BYTES = 8192 * MIB
MAX_PACKING_RATIO = 200  # applies above MAX_ROW_BYTES; text packs about 5 to 1


def unpacked_limit(packed_bytes: int) -> int:
    return min(max(MAX_ROW_BYTES, MAX_PACKING_RATIO * packed_bytes), MAX_UNPACKED_BYTES)


def check_unpacked(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise HintRLError(f"{where} holds more than {limit // MIB:,} MiB unpacked, the limit for a file of its size.")


def check_row_size(size: int, where: str) -> None:
    if size > MAX_ROW_BYTES:
        raise HintRLError(f"{where}: the row is larger than the limit of {MAX_ROW_BYTES // MIB} MiB.")


def too_deep(where: str) -> HintRLError:
    return HintRLError(f"{where}: the row is nested deeper than the limit of {MAX_DEPTH} levels.")


def check_depth(value: Any, where: str) -> None:
    if is_too_deep(value):
        raise too_deep(where)


def inflate(packed: bytes, where: str) -> bytes:
    """Unpacks gzip or zlib data, of one member or several."""
    limit, size, pieces = unpacked_limit(len(packed)), 0, []
    try:
        while packed:
            stream = zlib.decompressobj(wbits=47)
            pieces.append(stream.decompress(packed, limit - size + 1))
            size += len(pieces[-1])
            check_unpacked(size, limit, where)
            if not stream.eof:
                raise zlib.error("it ends early")
            packed = stream.unused_data.lstrip(b"\0")
    except zlib.error as error:
        raise HintRLError(f"{where}: the compressed data is damaged ({error}).") from error
    return b"".join(pieces)
