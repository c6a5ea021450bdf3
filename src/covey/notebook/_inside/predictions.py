"""Checking predictions, and the test variable, against the test table as its file has it."""

import contextlib
import functools
from pathlib import Path
from typing import Any

_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    ".csv": ("read_csv", {}),
    ".tsv": ("read_csv", {"sep": "\t"}),
    ".jsonl": ("read_json", {"lines": True}),
    ".json": ("read_json", {}),
    ".xlsx": ("read_excel", {}),
    ".parquet": ("read_parquet", {}),
}
TABLE_SUFFIXES = tuple(_READERS)


def has_test_rows(value: Any, folder: str, test_call: str) -> bool:
    """Tell whether a variable still has the test table's rows. Its columns may have changed.

    Args:
        value: The variable.
        folder: The folder to which paths are relative.
        test_call: The pandas call that reads the test table.

    Returns:
        Whether it has as many rows and, if it still has the column of ids, the same ids.
    """
    if value is None:
        return False
    test = _input(folder, test_call)
    if getattr(value, "shape", ())[:1] != (len(test),):
        return False
    key = _id_column(test)
    kept = key is not None and list(getattr(value, "columns", ())).count(key) == 1
    # A first column that a cell has scaled or encoded was a feature, and no id.
    if not kept or value[key].dtype != test[key].dtype:
        return True
    return _ids(value[key]) == _ids(test[key])


def fault_of(name: str, folder: str, test_call: str | None, sample_call: str | None) -> str:
    """Check a file of predictions.

    Args:
        name: The file.
        folder: The folder to which paths are relative.
        test_call: The pandas call that reads the test table, if there is one.
        sample_call: The one that reads the sample submission, if there is one.

    Returns:
        What is wrong with it, as a sentence; empty if nothing is.
    """
    import pandas as pd

    reader, options = _READERS[Path(name.lower().removesuffix(".gz")).suffix]
    try:
        made = getattr(pd, reader)(Path(folder, name), **options)
    except Exception as error:  # each format's library has errors of its own
        return f"{name} cannot be read as a table: {error!s:.200}"
    test = None if test_call is None else _input(folder, test_call)
    sample = None if sample_call is None else _input(folder, sample_call)
    if sample is not None and list(map(str, made.columns)) != list(map(str, sample.columns)):
        return (
            f"{name} has the columns {list(made.columns)!s:.300}, and the sample submission has "
            f"{list(sample.columns)!s:.300}."
        )
    # A sample may show a few rows only, or have several for each row of the test table.
    by_sample = test is None or (sample is not None and len(sample) > len(test))
    due, what = (sample, "the sample submission") if by_sample else (test, "the test table")
    assert due is not None
    if len(made) != len(due):
        return f"{name} has {len(made)} rows, and {what} has {len(due)}."
    key = _id_column(due)
    if key in made.columns and (absent := _ids(due[key]) - _ids(made[key])):
        return f"{name} lacks {len(absent)} of the {key} values of {what}, such as {min(absent)}."
    for column in made.columns:
        if (test is None or column not in test.columns) and (empty := made[column].isna().sum()):
            return f"{name} has no value for {column!r} in {empty} rows."
    return ""


@functools.cache
def _input(folder: str, call: str) -> Any:
    import pandas as pd

    with contextlib.chdir(folder):
        table = eval(call, {"pd": pd})
    return table.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)


def _id_column(table: Any) -> Any:
    """The first column, if it can be ids. pandas calls an index that was saved "Unnamed: 0"."""
    first = table.iloc[:, 0]
    usable = first.dtype.kind in "iO" and first.is_unique and first.name != "Unnamed: 0"
    return first.name if usable else None


def _ids(column: Any) -> set[str]:
    """As text, in which 7, 7.0 and "007" are one id: reading a CSV file loses the difference."""
    return set(column.astype(str).str.strip().str.removesuffix(".0").str.lstrip("0").fillna(""))
