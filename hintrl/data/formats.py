"""Rows from a file's bytes. The format is told from the content, so the extension does not matter."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chardet

from hintrl.data import limits
from hintrl.data.tables import table_rows
from hintrl.errors import HintRLError
from hintrl.support.nesting import MAX_DEPTH

Located = tuple[str, Any]  # "line 3" or "row 3", and what stands there

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# These are told from Windows-1252 only to be refused: any bytes would pass as that.
OTHER_ENCODINGS = ["cp1251", "gb18030", "cp932", "cp949"]
_FIX = "Save it as UTF-8, or name its encoding with --encoding or data.encoding"
# LaTeX with one backslash, which JSON reads as a control character and the rest of the word.
_LOST_BACKSLASH = re.compile(
    r"(?<!\\)\\(?:[fb][a-z]{2,}|t(?:imes|ext\w*|heta|an|frac|riangle|au|ilde)|r(?:ight\w*|ho|angle|floor|ceil)|n(?:eq|abla|otin))\b"
)
_SPACE = re.compile(r"\s*")
_OPENS_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]\"])")
_WRAPPERS = ("data", "rows", "problems", "questions", "examples", "items", "records")
_DECODER = json.JSONDecoder(strict=False)


def file_rows(
    data: bytes, source: str, encoding: str, is_header: Callable[[Sequence[str]], bool], notes: list[str]
) -> Iterator[Located]:
    limits.check_unpacked(len(data), limits.MAX_UNPACKED_BYTES, source)
    if data.startswith(b"\x1f\x8b"):
        data = limits.inflate(data, source)
    if data.startswith(b"PAR1"):
        from hintrl.data.parquet import parquet_rows  # slow to import

        return parquet_rows(data, source)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise HintRLError(f"{source} is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
    if data.startswith(b"version https://git-lfs"):
        raise HintRLError(f"{source} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    text = _text(data, source, encoding, notes)
    if _OPENS_JSON.match(text):
        return _json_rows(text, source, notes)
    if found := re.search(r'^\{\s*"[^"\n]*"\s*:', text[:4096], re.MULTILINE):
        line = text.count("\n", 0, found.start())
        if text.count('"', 0, found.start()) % 2 == 0:  # not inside a quoted cell
            notes.append(f"the {line} line(s) above the first JSON object were skipped")
            return _json_rows(text, source, notes, found.start())
    return table_rows(text, source, is_header, notes)


def _text(data: bytes, source: str, encoding: str, notes: list[str]) -> str:
    """Lines end in \\n, and no line starts with a byte-order mark: joined files have one each."""
    used = encoding or _detected(data)
    if not used or (not encoding and used in OTHER_ENCODINGS):
        raise HintRLError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. {_FIX}.")
    try:
        text = data.decode(used)
    except (LookupError, UnicodeDecodeError) as error:
        raise HintRLError(f"{source} cannot be read as {used} ({error}). {_FIX}.") from error
    if not encoding and used == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
        notes.append(f"it was read as Windows-1252, with words such as {word[0]}. Is that wrong? {_FIX}")
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text)
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise HintRLError(f"{source}, line {line}: this is not text. hintrl reads JSON, CSV, TSV and Parquet.")
    return text


def _detected(data: bytes) -> str | None:
    options = {"include_encodings": ENCODINGS + OTHER_ENCODINGS, "no_match_encoding": None, "compat_names": False}
    return chardet.detect(data, max_bytes=max(len(data), 1), **options)["encoding"]  # type: ignore[arg-type]


def _json_rows(text: str, source: str, notes: list[str], at: int = 0) -> Iterator[Located]:
    """JSON lines, arrays, and objects that span lines, read one row at a time so that each has its line."""
    if slips := list(itertools.islice(_LOST_BACKSLASH.finditer(text), 3)):
        lines = dict.fromkeys(f"line {text.count(chr(10), 0, slip.start()) + 1}" for slip in slips)
        notes.append(f"{', '.join(lines)}: JSON reads {slips[0][0]} as a control character. Double LaTeX's backslashes")
    line, counted, in_array = 1, 0, False
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] == "," or text[at] == "[]"[in_array]:
            in_array ^= text[at] != ","
            at += 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        where = f"{source}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise limits.too_deep(where) from None
        except ValueError as error:
            fix = " In JSON, write each backslash of LaTeX twice." if "escape" in str(error) else ""
            raise HintRLError(f"{where}: the row that starts here is not JSON ({error}).{fix}") from error
        wrapped = _unwrap(value) if not in_array else None
        if wrapped is None:
            limits.check_row_size(end - at, where)
        if text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH:
            limits.check_depth(value, where)
        yield from [(f"line {line}", value)] if wrapped is None else numbered(wrapped)
        at = end
    if in_array:
        raise HintRLError(f"{source}, line {line}: the file ends before its array does. Was it cut short?")


def _unwrap(value: Any) -> list[Any] | None:
    """The rows of a document such as {"data": [...]}."""
    if isinstance(value, dict) and not any(str(key).lower() in ("question", "problem", "prompt") for key in value):
        for key, rows in value.items():
            if key.lower() in _WRAPPERS and isinstance(rows, list) and rows and isinstance(rows[0], dict):
                return rows
    return None


def numbered(rows: Any) -> Iterator[Located]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def numbered_and_checked(rows: Any, source: str) -> Iterator[Located]:
    """Rows that a program made, which no file's limits have seen."""
    for place, row in numbered(rows):
        limits.check_depth(row, f"{source}, {place}")
        yield place, row
