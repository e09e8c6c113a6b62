"""Rows of a CSV or TSV file. The separator and the header are found by looking for known column names."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hintrl.data import limits
from hintrl.errors import HintRLError

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 30
_THOUSANDS_OR_DECIMAL = re.compile(r"\s*-?[1-9]\d{0,2}[,.]\d{3}\s*")
_DECIMAL_COMMA = re.compile(r"-?\d+([.\s]\d{3})*,(\d{1,2}|\d{4,})|-?0,\d+")


def table_rows(
    text: str, source: str, is_header: Callable[[Sequence[str]], bool], notes: list[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    if not text.strip():
        return iter(())
    csv.field_size_limit(limits.MAX_ROW_BYTES)
    skipped, separator = _find_header(text, source, is_header)
    try:
        rows = list(_rows(text, source, skipped, delimiter=separator, skipinitialspace=separator != "\t"))
    except HintRLError as error:
        if separator != "\t":
            raise
        try:  # many programs write TSV without quoting, so that a quotation mark is only text
            rows = list(_rows(text, source, skipped, delimiter="\t", quoting=csv.QUOTE_NONE))
        except HintRLError:
            raise error from None
    cells = ((where, cell) for where, row in rows for cell in row.values() if _DECIMAL_COMMA.fullmatch(cell))
    for where, cell in itertools.islice(cells, 1):
        notes.append(f"{where}: {cell} is read as two numbers. If it is a decimal, write it with a point")
    grouped = ((where, cell) for where, row in rows for cell in row.values() if _THOUSANDS_OR_DECIMAL.fullmatch(cell))
    for where, cell in itertools.islice(
        grouped, int(separator == ";")
    ):  # such files come from lands of the decimal comma
        reading = "has a thousands separator" if "," in cell else "is a decimal"
        notes.append(f"{where}: {cell} is read as if it {reading}. Write 1125 or 1.1250, whichever is meant")
    return iter(rows)


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _find_header(text: str, source: str, is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str]:
    lines = [line[:8192] for line in itertools.islice(_lines(text), HEADER_SEARCH_LINES)]
    splits = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    # A title may be the one word "Problem", so a line with several cells comes first.
    for fewest_cells in (2, 1):
        for number, separator, cells in splits:
            if sum(map(bool, cells)) >= fewest_cells and is_header(cells):
                return number, separator
    number, line = next((number, line) for number, line in enumerate([*lines, "?"], 1) if line.strip())
    raise HintRLError(
        f"{source}, line {number}: this is neither JSON nor a table whose header names the question: "
        f"{line.strip()[:120]!r}. Name the columns question and answer, or map them, as in "
        "--columns question=NAME,answer=NAME (data.columns in a config)."
    )


def _rows(text: str, source: str, skipped: int, **dialect: Any) -> Iterator[tuple[str, dict[str, str]]]:
    reader = csv.reader(itertools.islice(_lines(text), skipped, None), strict=True, **dialect)
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise HintRLError(f"{source}, line {line}: the header has the column {twice[0]} twice.")
        width = max(index for index, name in enumerate(header) if name) + 1
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise HintRLError(
                    f"{source}, line {line}: the row has {len(cells)} cells, and the header has {width}. "
                    f"Put quotation marks around a cell that holds {dialect['delimiter']!r}."
                )
            if [cell.strip() for cell in cells] != header:  # joined files repeat it
                limits.check_row_size(sum(map(len, cells)), f"{source}, line {line}")
                padded = itertools.chain(cells, itertools.repeat(""))
                yield f"line {line}", {name: cell for name, cell in zip(header, padded, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = "the row is larger than the limit" if "limit" in str(error) else "a quotation mark is unmatched"
        raise HintRLError(f"{source}, line {line}: {cause} ({error}).") from error
