"""From a file's bytes to its text, whichever program saved it."""

import codecs
import re

from hintrl.errors import HintRLError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_FIX = "Save it as UTF-8, or name its encoding with --encoding or data.encoding."


def decode(data: bytes, source: str, encoding: str, notes: list[str]) -> str:
    """Lines end in \\n, and no line starts with a byte-order mark: joined files have one each."""
    encoding = encoding or _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError as error:
        raise HintRLError(f"There is no encoding {encoding!r}.") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        if encoding:
            raise HintRLError(f"{source}, line {line}: this is not valid {encoding}. {_FIX}") from error
        text = _as_windows_text(data, f"{source}, line {line}")
        notes.append(f"line {line} is not UTF-8, so the file was read as Windows-1252")
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text)
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise HintRLError(f"{source}, line {line}: this is not text. hintrl reads JSON, CSV, TSV and Parquet.")
    return text


def _evident_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = (data[start:400:2] for start in (0, 1))
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 > odd.count(0) else ""


def _as_windows_text(data: bytes, where: str) -> str:
    """Western text has a letter here and there outside ASCII. Other scripts have runs, and are not guessed at."""
    if not data.decode("utf-8", "ignore").isascii() or re.search(rb"[\xc0-\xff]{3}|[\x80-\xff]{4}", data):
        raise HintRLError(f"{where}: this is not UTF-8, and its encoding is not evident. {_FIX}")
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError as error:
        raise HintRLError(f"{where}: this is neither UTF-8 nor Windows-1252. {_FIX}") from error
