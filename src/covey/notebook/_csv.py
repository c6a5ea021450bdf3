"""The options with which pandas reads a CSV file correctly."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey._errors import UsageError
from covey.notebook._layout import (
    NUMBER,
    OTHER_MARK,
    SAMPLE_ROWS,
    SPACES,
    Row,
    all_numbers,
    find_table,
    is_header,
)
from covey.notebook._text_file import TextFile

# The comma is last: it loses a tie, as it may be part of the numbers.
_SEPARATORS = ";\t|,"
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_SHEET_ERROR = re.compile(r"#(?:DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
# A wide table's sample has fewer rows.
_SAMPLE_CELLS = 200_000
_LONGEST_LINE = 100_000
_CODE = re.compile(r"0\d+")


def csv_options(file: TextFile, decimal: str | None) -> dict[str, Any]:
    """Work out how a CSV file is written.

    Args:
        file: The file.
        decimal: The decimal mark, if the user has named it.

    Returns:
        Keyword arguments for `pandas.read_csv`.

    Raises:
        UsageError: It has no data, is malformed, or its numbers can be read in two ways.
    """
    try:
        return _options(file, decimal)
    except csv.Error as error:
        raise UsageError(f"{file.path}: is not CSV: {error}. Look for an unclosed quote.") from None


def _options(file: TextFile, decimal: str | None) -> dict[str, Any]:
    separator = max(_SEPARATORS, key=lambda each: _regular_rows(_first_rows(file, each, 200)))
    sample = _first_rows(file, separator, SAMPLE_ROWS)
    options = {} if separator == "," else {"sep": separator}
    layout, header = find_table(str(file.path), sample)
    width = len(sample[header])
    with file.lines() as lines:
        first = list(itertools.islice(lines, header + 20))
    errors, first_gap = _scan_text(file, separator, first[: header + 1])
    overlong = any(len(row) > width for row in sample[header:])
    blank: list[int] = []
    notes: list[int] = []
    # Parsing every row here costs as much as pandas' own reading, so do it only when needed.
    # pandas refuses an overlong row itself, unless it is told which columns to take.
    start = 0 if len(sample) < SAMPLE_ROWS // 10 or overlong or "usecols" in layout else first_gap
    if start is not None:
        blank, notes = _scan_rows(file, separator, header, width, start)
    if skipped := sorted([*blank, *notes]):
        layout["skiprows"] = [*range(header), *skipped]
    if overlong:
        layout["index_col"] = False  # or pandas takes rows that end in a separator as shifted
    if f"{separator} " in first[header]:
        layout["skipinitialspace"] = True
    if errors:
        layout["na_values"] = sorted(errors)
    names = list(range(width)) if "header" in layout else sample[header]
    missing = _MISSING | errors
    body = sample[header + ("header" not in layout) : notes[0] if notes else None]
    columns = {
        (f"Unnamed: {n}" if name == "" else name): [  # as pandas names it
            cell for row in body if n < len(row) and (cell := row[n].strip()) not in missing
        ]
        for n, name in enumerate(names)
    }
    options |= _number_options(file.path, columns, separator, decimal)
    # Left to find it out, pandas' own parser miscounts a row that starts with a separator.
    if all(line.endswith("\r") for line in first[:-1]) and "engine" not in options:
        layout["lineterminator"] = "\r"
    return options | layout


def _rows(file: TextFile, separator: str) -> Iterator[list[str]]:
    with file.lines() as lines:
        yield from csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _first_rows(file: TextFile, separator: str, most: int) -> list[list[str]]:
    rows, cells = [], 0
    for row in itertools.islice(_rows(file, separator), most):
        rows.append(row)
        if (cells := cells + len(row)) > _SAMPLE_CELLS and len(rows) >= SAMPLE_ROWS // 10:
            break
    return rows


def _regular_rows(sample: list[list[str]]) -> int:
    """How many rows have the usual width, if that is more than one and a header has it."""
    rows = [row for row in sample if any(row)]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    if width < 2:
        return 0
    first = next(n for n, row in enumerate(rows) if len(row) == width)
    return count if first == 0 or is_header(rows[first], rows[first + 1 :]) else 0


def _scan_text(file: TextFile, separator: str, first: list[str]) -> tuple[set[str], int | None]:
    """Find a file's spreadsheet errors, and the offset of the first row that may be empty.

    `first` are the lines up to the header, in which empty rows do not count.
    """
    end = "\r" if first[-1].endswith("\r") else "\n"
    blank = re.escape(f'{separator} \t\r"')
    # The look-ahead dismisses most lines by their first character, which halves the time.
    gap = re.compile(rf"{end}(?=[{blank}\n`])[{blank}]*[{end}`]")
    errors: set[str] = set()
    first_gap, rest, offset, skipped = None, "", 0, sum(map(len, first)) - 1
    for piece in itertools.chain(file.pieces(), [end + "."]):
        text = rest + piece
        # Fixed-width exports pad with NUL, which pandas drops. It would also drop what follows one.
        if "\0" in text and re.search(rf"\0[^\0{blank}\n]", text):
            raise UsageError(
                f"{file.path}: has NUL characters inside values, which pandas would cut short. "
                "Remove them or, if it is UTF-16, pass --encoding utf-16-le."
            )
        if "#" in text:
            errors.update(_SHEET_ERROR.findall(text))
        if piece == end + "." and not rest.strip():  # the last line had its own end
            break
        if first_gap is None and (found := gap.search(text, max(0, skipped - offset))):
            first_gap = offset + found.start()
        rest = text[max(text.rfind(end), len(text) - _LONGEST_LINE, 0) :]
        offset += len(text) - len(rest)
    return errors, first_gap


def _rows_from(file: TextFile, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Rows with their numbers. Those before the character `start` are only counted, if possible."""
    with file.lines() as lines:
        count = offset = 0
        while batch := lines.readlines(2**16):
            text = "".join(batch)
            if (offset := offset + len(text)) > start or not _has_a_row_a_line(text, separator):
                break
            count += len(batch)
        rest = itertools.chain(batch, lines)
        yield from enumerate(csv.reader(rest, delimiter=separator, skipinitialspace=True), count)


def _has_a_row_a_line(text: str, separator: str) -> bool:
    """Whether every quote opens at the start of a value, and closes on the same line."""
    parts = text.split('"')
    quoted, before = "".join(parts[1::2]), {part[-1:] for part in parts[:-1:2]}
    on_one_line = len(parts) % 2 == 1 and "\n" not in quoted and "\r" not in quoted
    return on_one_line and before <= {"", separator, "\n", "\r"}


def _scan_rows(
    file: TextFile, separator: str, header: int, width: int, start: int
) -> tuple[list[int], list[int]]:
    """The numbers of the rows that have only separators, and of the notes under the table."""
    blank: list[int] = []
    notes: list[int] = []
    after_gap = False
    for number, row in _rows_from(file, separator, start):
        if number <= header:
            continue
        if not any(map(str.strip, row)):
            after_gap = True
            blank += [number] * bool(row)
        # Lines of text under the table, set apart from it, are notes if no data follows them.
        elif (after_gap and _is_note(row, width)) or row == ["```"]:
            notes.append(number)
        elif len(row) > width and any(map(str.strip, row[width:])):
            raise UsageError(
                f"{file.path}: row {number + 1} has {len(row)} values, and the header has {width}. "
                f"Put quotes around any value that holds {separator!r}."
            )
        else:
            notes, after_gap = [], False
    return blank, notes


def _is_note(row: Row, width: int) -> bool:
    return width > 2 and not any(cell.strip() for cell in row[1:]) and not all_numbers(row)


def _number_options(
    path: Path, columns: dict[Any, list[str]], separator: str, decimal: str | None
) -> dict[str, Any]:
    readable = {
        mark: [name for name, cells in columns.items() if all(map(number.fullmatch, cells))]
        for mark, number in NUMBER.items()
    }
    either = [name for name in readable["."] if name in readable[","]]
    if decimal is None and len(readable["."]) == len(readable[","]) == len(either):
        # 1,234 could be a thousand or a fraction, so ask. 1.234 is taken for a fraction, except
        # in a file with semicolons.
        doubtful = ",." if separator == ";" else ","
        for name in either:
            if cell := next((c for c in columns[name] if any(m in c for m in doubtful)), None):
                raise UsageError(
                    f'{path}: column "{name}": {cell} can be read in two ways. '
                    "Name the decimal mark: --decimal . or --decimal ,"
                )
    mark = decimal or max(".,", key=lambda mark: len(readable[mark]))
    numbers = "".join(cell for name in readable[mark] for cell in columns[name])
    thousands = next((each for each in OTHER_MARK[mark] + SPACES if each in numbers), None)
    options: dict[str, Any] = {"decimal": ","} if mark == "," else {}
    # Keep as text what pandas would take for numbers: codes such as 007 and, once it is given a
    # thousands mark, dates such as 01.02.2024.
    text = [n for n in readable[mark] if any(map(_CODE.fullmatch, columns[n]))]
    if thousands:
        options |= {"thousands": thousands} | ({} if thousands.isascii() else {"engine": "python"})
        grouped = [name for name, cells in columns.items() if any(thousands in c for c in cells)]
        text += [name for name in grouped if name not in readable[mark]]
    return options | ({"dtype": dict.fromkeys(text, "str")} if text else {})
