"""From a data file to the pandas call that reads it correctly. The notebook keeps that call."""

import csv
import hashlib
import io
import itertools
import keyword
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from covey._errors import UsageError, describe, require_choice
from covey._files import read_text
from covey.notebook._job import Source

MAX_FILE_BYTES = 500_000_000
MAX_TABLES = 20
_SAMPLE_ROWS = 5000
# The comma is last: it loses a tie, as it may be part of the numbers.
_SEPARATORS = ";\t|,"
_OTHER_MARK = {".": ",", ",": "."}
_SPACES = " \u00a0\u202f"
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_SHEET_ERRORS = frozenset(["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"])
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|(?=[{mark}]\d))"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER_MARK.items()
}


def read_sources(paths: Sequence[Path], folder: Path, decimal: str | None) -> tuple[Source, ...]:
    """One table is `df`. Several are named after their files and sheets."""
    if not paths:
        raise UsageError("Give at least one data file.")
    if decimal is not None:
        require_choice("decimal", decimal, _OTHER_MARK)
    found = []
    for path in {path.resolve(): path for path in paths}.values():
        relative = os.path.relpath(path.parent.resolve() / path.name, folder)
        found.append((path, relative, _calls(path, relative, decimal)))
    count = sum(len(calls) for _, _, calls in found)
    if count > MAX_TABLES:
        raise UsageError(f"The data has {count} tables, and the limit is {MAX_TABLES}.")
    taken = {"pd", "np", "plt", "random"}
    return tuple(
        Source(
            str(path.resolve()),
            relative,
            digest_of(path),
            {_variable("df" if count == 1 else label, taken): c for label, c in calls.items()},
        )
        for path, relative, calls in found
    )


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _variable(label: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", label).lower()).strip("_")
    if not name.isidentifier() or keyword.iskeyword(name):
        name = f"table_{name}" if f"table_{name}".isidentifier() else "table"
    while name in taken:
        name += "_2"
    taken.add(name)
    return name


def _calls(path: Path, relative: str, decimal: str | None) -> dict[str, str]:
    if not path.is_file():
        raise UsageError(f"{path}: there is no such file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path}: is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    kind = path.suffix.lower()
    if kind in (".csv", ".tsv", ".txt"):
        try:
            return {path.stem: _spell("read_csv", relative, _csv_options(path, decimal))}
        except csv.Error as error:
            raise UsageError(f"{path}: is not CSV: {error}. Look for an unclosed quote.") from None
    if kind == ".xlsx":
        sheets = _sheets(path)
        return {
            path.stem if len(sheets) == 1 else name: _spell("read_excel", relative, options)
            for name, options in sheets.items()
        }
    if kind == ".parquet":
        return {path.stem: _spell("read_parquet", relative, {})}
    raise UsageError(f"{path}: covey reads .csv, .tsv, .txt, .xlsx and .parquet. Save it as one.")


def _spell(function: str, relative: str, options: dict[str, Any]) -> str:
    arguments = [repr(relative), *(f"{name}={value!r}" for name, value in options.items())]
    return f"pd.{function}({', '.join(arguments)})"


def _csv_options(path: Path, decimal: str | None) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_FILE_BYTES)

    def records(separator: str) -> Iterator[list[str]]:
        lines.seek(0)
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def regularity(separator: str) -> int:
        """How many rows have the usual width, if that is more than one and a header has it."""
        rows = [row for row in itertools.islice(records(separator), 200) if any(row)]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        if width < 2:
            return 0
        first = next(row for row in rows if len(row) == width)
        return 0 if first is not rows[0] and _all_numbers(first) else count

    lines = io.StringIO(text, newline="")
    separator = max(_SEPARATORS, key=regularity)
    sample = list(itertools.islice(records(separator), _SAMPLE_ROWS))
    options = {} if separator == "," else {"sep": separator}
    layout, header = _layout(str(path), sample)
    width, blank = len(sample[header]), []
    notes: list[int] = []
    errors: set[str] = set()
    after_gap = False
    for number, row in enumerate(records(separator)):
        errors |= _SHEET_ERRORS.intersection(row)
        # Lines of text under the table, set apart from it, are notes if no data follows them.
        if not any(cell.strip() for cell in row):
            after_gap = True
        elif (after_gap or row == ["```"]) and number > header and _is_note(row, width):
            notes.append(number)
        else:
            notes, after_gap = [], False
        if number > header and row and not any(cell.strip() for cell in row):
            blank.append(number)
        elif number > header and any(cell.strip() for cell in row[width:]):
            raise UsageError(
                f"{path}: row {number + 1} has {len(row)} values, and the header has {width}. "
                f"Put quotes round any value that holds {separator!r}."
            )
    if skipped := sorted([*blank, *notes]):
        layout["skiprows"] = [*range(header), *skipped]
    if any(len(row) > width for row in sample[header:]):
        layout["index_col"] = False  # or pandas takes rows that end in a separator as shifted
    if f"{separator} " in text[:10_000].partition("\n")[0]:
        layout["skipinitialspace"] = True
    if errors:
        layout["na_values"] = sorted(errors)
    names = list(range(width)) if "header" in layout else sample[header]
    missing = _MISSING | errors
    body = sample[header + ("header" not in layout) : notes[0] if notes else None]
    columns = {
        name: [cell for row in body if n < len(row) and (cell := row[n].strip()) not in missing]
        for n, name in enumerate(names)
    }
    return options | _number_options(path, columns, separator, decimal) | layout


def _is_note(row: Sequence[str], width: int) -> bool:
    return width > 2 and not any(cell.strip() for cell in row[1:]) and not _all_numbers(row)


def _layout(place: str, rows: Sequence[Sequence[str]]) -> tuple[dict[str, Any], int]:
    """Where the table lies among titles and empty columns, and the index of its first row."""
    filled = [[n for n, cell in enumerate(row) if cell.strip()] for row in rows]
    if sum(map(bool, filled)) < 2:
        raise UsageError(f"{place}: has no rows of data.")
    reach = Counter(row[-1] for row in filled if row).most_common(1)[0][0]
    header = next(n for n, row in enumerate(filled) if row and row[-1] >= reach)
    options: dict[str, Any] = {"skiprows": header} if header else {}
    if _all_numbers(rows[header]):
        options["header"] = None
    used = sorted({n for row in filled[header:] for n in row})
    if len(used) < len(rows[header]):
        options["usecols"] = used
    return options, header


def _all_numbers(row: Sequence[str]) -> bool:
    return all(any(n.fullmatch(cell) for n in _NUMBER.values()) for cell in row if cell.strip())


def _number_options(
    path: Path, columns: dict[Any, list[str]], separator: str, decimal: str | None
) -> dict[str, Any]:
    readable = {
        mark: [name for name, cells in columns.items() if all(map(number.fullmatch, cells))]
        for mark, number in _NUMBER.items()
    }
    either = [name for name in readable["."] if name in readable[","]]
    if decimal is None and len(readable["."]) == len(readable[","]) == len(either):
        # Nothing tells 1,234 the thousand from 1,234 the fraction. Only 1.234 has a usual sense.
        doubtful = ",." if separator == ";" else ","
        for name in either:
            if cell := next((c for c in columns[name] if any(m in c for m in doubtful)), None):
                raise UsageError(
                    f'{path}: column "{name}": {cell} can be read in two ways. '
                    "Name the decimal mark: --decimal . or --decimal ,"
                )
    mark = decimal or max(".,", key=lambda mark: len(readable[mark]))
    numbers = "".join(cell for name in readable[mark] for cell in columns[name])
    thousands = next((each for each in _OTHER_MARK[mark] + _SPACES if each in numbers), None)
    options: dict[str, Any] = {"decimal": ","} if mark == "," else {}
    # pandas would make numbers of codes such as 007 and, told of thousands, of 01.02.2024.
    text = [n for n in readable[mark] if any(re.fullmatch(r"0\d+", cell) for cell in columns[n])]
    if thousands:
        options |= {"thousands": thousands} | ({} if thousands.isascii() else {"engine": "python"})
        grouped = [name for name, cells in columns.items() if any(thousands in c for c in cells)]
        text += [name for name in grouped if name not in readable[mark]]
    return options | ({"dtype": dict.fromkeys(text, "str")} if text else {})


def _sheets(path: Path) -> dict[str, dict[str, Any]]:
    import openpyxl  # type: ignore[import-untyped]

    samples = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
                raise UsageError(f"{path}: unpacks to more than {MAX_FILE_BYTES:,} bytes.")
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                rows = itertools.islice(sheet.iter_rows(values_only=True), _SAMPLE_ROWS)
                samples[sheet.title] = [["" if v is None else str(v) for v in row] for row in rows]
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: is not an Excel workbook ({describe(error)}).") from None
    sheets = {
        name: {"sheet_name": name} | _layout(f"{path}: {name}", rows)[0]
        for name, rows in samples.items()
        if sum(any(cell.strip() for cell in row) for row in rows) > 1
    }
    if not sheets:
        raise UsageError(f"{path}: no sheet has rows of data.")
    return sheets
