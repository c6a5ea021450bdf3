"""From a data file to the pandas call that reads it correctly. The notebook keeps that call."""

import functools
import hashlib
import importlib.metadata
import itertools
import keyword
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError, describe, require_choice
from covey.notebook._csv import csv_options
from covey.notebook._job import Source
from covey.notebook._layout import OTHER_MARK, SAMPLE_ROWS, find_table
from covey.notebook._text_file import MAX_FILE_BYTES, TextFile, require_within_limit

MAX_TABLES = 20
_CSV = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*_CSV, *_JSON, ".xlsx", ".parquet")
# By default pandas reads "007" as 7, and the numbers in a column named "..._at" as dates.
_AS_WRITTEN = {"dtype": False, "precise_float": True}
_AS_WRITTEN_BEFORE_PANDAS_3_1 = {**_AS_WRITTEN, "convert_dates": False}


def read_sources(
    paths: Sequence[Path],
    folder: Path,
    decimal: str | None = None,
    encoding: str | None = None,
    taken: Collection[str] = (),
) -> tuple[Source, ...]:
    """Work out how to load each table in the data files.

    Args:
        paths: The files.
        folder: The notebook's folder, to which the calls' paths are relative.
        decimal: The decimal mark of CSV files, if it is not to be found out.
        encoding: The encoding of text files, if it is not to be found out.
        taken: Variables that the notebook has already.

    Returns:
        A source for each file. One table is `df`; several are named after their files and sheets.

    Raises:
        UsageError: A file is missing, too large, or cannot be read for certain.
    """
    if decimal is not None:
        require_choice("decimal", decimal, OTHER_MARK)
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise UsageError(f'There is no encoding "{encoding}". Try cp1252 or utf-16.') from None
    found = []
    for path in {path.resolve(): path for path in paths}.values():
        relative = os.path.relpath(path.parent.resolve() / path.name, folder)
        found.append((path, relative, _calls(path, relative, decimal, encoding)))
    count = sum(len(calls) for _, _, calls in found)
    if count > MAX_TABLES:
        raise UsageError(f"The data has {count} tables, and the limit is {MAX_TABLES}. Give fewer.")
    alone = count == 1 and not taken
    used = {"pd", "np", "plt", "random", *taken}
    return tuple(
        Source(
            str(path.resolve()),
            relative,
            {_variable("df" if alone else label, used): c for label, c in calls.items()},
            checksum_of(path),
        )
        for path, relative, calls in found
    )


def checksum_of(path: Path) -> str:
    """Compute a checksum, to notice when a file changes.

    Args:
        path: The file.

    Returns:
        Its size and its CRC-32.
    """
    found = path.stat()
    return _checksum(path.resolve(), found.st_size, found.st_ctime_ns)


@functools.lru_cache(maxsize=4 * MAX_TABLES)
def _checksum(path: Path, size: int, changed: int) -> str:
    """`size` and `changed` are part of the cache key, so a changed file is read again."""
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(2**18):
            crc = zlib.crc32(piece, crc)
    return f"{size}:{crc:08x}"


def has_changed(source: Source) -> bool:
    """Check a data file.

    Args:
        source: The file, as it was when the run began.

    Returns:
        Whether it is gone or differs.
    """
    path = Path(source.path)
    if not path.is_file():
        return True
    if source.checksum:
        return checksum_of(path) != source.checksum
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != source.sha256


def unpacked_name(path: str | Path) -> Path:
    """Find the name whose suffix says a file's format.

    Args:
        path: The file.

    Returns:
        Its name without any .gz.
    """
    name = Path(Path(path).name)
    return Path(name.stem) if name.suffix.lower() == ".gz" else name


def _variable(label: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", label).lower()).strip("_")
    if not name.isidentifier() or keyword.iskeyword(name):
        name = f"table_{name}" if f"table_{name}".isidentifier() else "table"
    while name in taken:
        name += "_2"
    taken.add(name)
    return name


def _calls(path: Path, relative: str, decimal: str | None, encoding: str | None) -> dict[str, str]:
    if not path.is_file():
        raise UsageError(f"{path}: there is no such file.")
    require_within_limit(path)
    name = unpacked_name(path)
    if name.suffix.lower() in _CSV:
        file = TextFile.open(path, encoding)
        options = {"encoding": file.encoding} | csv_options(file, decimal)
        return {name.stem: _format_call("read_csv", relative, options)}
    if name.suffix.lower() in _JSON:
        return {name.stem: _json_call(TextFile.open(path, encoding), relative)}
    if path.suffix.lower() == ".xlsx":
        sheets = _sheets(path)
        return {
            path.stem if len(sheets) == 1 else sheet: _format_call("read_excel", relative, options)
            for sheet, options in sheets.items()
        }
    if path.suffix.lower() == ".parquet":
        return {path.stem: _format_call("read_parquet", relative, {})}
    raise UsageError(
        f"{path}: covey reads .csv, .tsv, .txt, .json and .jsonl, each also as .gz, and .xlsx and "
        ".parquet. Save it in one of those formats."
    )


def _format_call(function: str, relative: str, options: dict[str, Any]) -> str:
    arguments = [repr(relative), *(f"{name}={value!r}" for name, value in options.items())]
    return f"pd.{function}({', '.join(arguments)})"


def _json_call(file: TextFile, relative: str) -> str:
    is_old = importlib.metadata.version("pandas").startswith(("2.", "3.0."))
    as_written = _AS_WRITTEN_BEFORE_PANDAS_3_1 if is_old else _AS_WRITTEN
    options: dict[str, Any] = {"encoding": file.encoding, **as_written}
    by_lines = unpacked_name(file.path).suffix.lower() != ".json"
    for _ in file.pieces():  # refuses one that is too large unpacked, or in another encoding
        pass
    with file.lines() as lines:
        start = lines.read(2**16).lstrip()
    if not start:
        raise UsageError(f"{file.path}: has no rows of data.")
    if start[0] not in "[{":
        raise UsageError(f"{file.path}: is not a JSON table: it starts with {start[:20]!r}.")
    if re.match(r"\{.*\}\s*[\r\n]\{", start) or (by_lines and not re.match(r"\[\s*\{", start)):
        return _format_call("read_json", relative, options | {"lines": True})
    if start[0] == "[":
        return _format_call("read_json", relative, options)
    try:
        parts = msgspec.json.decode("".join(file.pieces()), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{file.path}: is not JSON: {error}.") from None
    if parts.keys() == {"schema", "data"}:
        return _format_call("read_json", relative, {"encoding": file.encoding, "orient": "table"})
    if parts.keys() - {"index"} == {"columns", "data"}:
        return _format_call("read_json", relative, options | {"orient": "split"})
    # As an API answers: the records are under one key, beside details of the request.
    lists = [key for key, raw in parts.items() if re.match(rb"\[\s*\{", memoryview(raw)[:200])]
    if len(lists) > 1:
        raise UsageError(
            f"{file.path}: has several lists of records ({', '.join(lists):.200}). "
            "Save each as a file of its own."
        )
    if lists:
        whole = _format_call("read_json", relative, options | {"typ": "series"})
        return f"pd.json_normalize({whole}[{lists[0]!r}])"
    return _format_call("read_json", relative, options)


def _sheets(path: Path) -> dict[str, dict[str, Any]]:
    import openpyxl  # type: ignore[import-untyped]

    samples = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
                raise UsageError(f"{path}: unpacks to more than {MAX_FILE_BYTES:,} bytes.")
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                rows = itertools.islice(sheet.iter_rows(values_only=True), SAMPLE_ROWS)
                samples[sheet.title] = [["" if v is None else str(v) for v in row] for row in rows]
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: is not an Excel workbook ({describe(error)}).") from None
    sheets = {
        name: {"sheet_name": name} | find_table(f"{path}: {name}", rows)[0]
        for name, rows in samples.items()
        if sum(any(cell.strip() for cell in row) for row in rows) > 1
    }
    if not sheets:
        raise UsageError(f"{path}: no sheet has rows of data.")
    return sheets
