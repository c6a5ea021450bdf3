"""Finding problems in a table that has just been loaded, and writing code for the safe fixes."""

import math
import re
import unicodedata
from typing import Any

_SAMPLE = 1000
_TOTAL = re.compile(r"\b(totals?|totale|sum|summe|somme|gesamt)\b", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_NEARLY_A_NUMBER = re.compile(r"[^\w]{0,3}\d[\d.,\s']*([^\w]{0,3}|\s[^\s\d]{1,5}|[a-z]{1,3})")
_DATE = re.compile(
    r"(\d\d?([./-])\d\d?\2(\d\d){1,2}|\d{4}[./]\d\d?[./]\d\d?|\d\d?[ -]\w{3,9}[ -]\d{4})( [\d:]+)?"
)
_DATE_COLUMN = re.compile(r"(\b|_)(date|day|datum)(\b|_)", re.IGNORECASE)
# The years 1982 to 2064, as a spreadsheet counts days.
_SERIAL_DAYS = (30_000, 60_000)


def has_total(table: Any) -> bool:
    """Check a table's last row.

    Args:
        table: The DataFrame.

    Returns:
        Whether it is labelled a total, and is one.
    """
    if len(table) < 3 or not any(isinstance(c, str) and _TOTAL.search(c) for c in table.iloc[-1]):
        return False
    columns = (column for _, column in table.items() if column.dtype.kind in "if")
    numbers = (column.astype(float) for column in columns)
    return any(math.isclose(each.iloc[:-1].sum(), each.iloc[-1]) for each in numbers)


def numbers_as_text(column: Any) -> str | None:
    """Find a cell such as (17.75) or $5, which makes text of a column of numbers.

    Args:
        column: A Series.

    Returns:
        Such a cell, if most of the column looks like numbers. A sum of it would join strings.
    """
    cells = [cell.strip() for cell in _text_cells(column)]
    near = [c for c in cells if _NEARLY_A_NUMBER.fullmatch(c) and not _DATE.fullmatch(c)]
    odd = next((cell for cell in cells if not _PLAIN_NUMBER.fullmatch(cell)), None)
    return odd if 2 * len(near) > len(cells) else None


def tidying(name: str, table: Any) -> list[str]:
    """Write the code that removes invisible differences, such as stray spaces.

    Args:
        name: The table's variable.
        table: The DataFrame.

    Returns:
        Lines of code; none if its first rows show no such thing.
    """
    lines = []
    labels = [_tidy(label) if isinstance(label, str) else label for label in table.columns]
    if len(set(labels)) < len(labels):
        return []
    if renamed := {old: new for old, new in zip(table.columns, labels, strict=True) if old != new}:
        lines.append(f"{name} = {name}.rename(columns={renamed!r})")
    untidy = [
        label
        for label, (_, column) in zip(labels, table.items(), strict=True)
        if any(cell != _tidy(cell) for cell in _text_cells(column)) and _is_text(column)
    ]
    if untidy:
        lines += [
            f"for column in {untidy!r}:",
            f'    text = {name}[column].str.normalize("NFC").str.replace("\\xa0", " ")',
            f"    {name}[column] = text.str.strip()",
            "del column, text",
        ]
    # A row of totals, since dropped, leaves a column of true and false without its type.
    if list(table.head(_SAMPLE).infer_objects().dtypes) != list(table.dtypes):
        lines.append(f"{name} = {name}.infer_objects()")
    return lines


def doubts(table: Any) -> list[str]:
    """Find the columns that look like numbers or dates, but did not load as such.

    Args:
        table: The DataFrame.

    Returns:
        A sentence for each cause. Converting them would take a guess, which is left to a cell.
    """
    found, at_the_top = [], []
    for label, column in table.items():
        place, cells = f"column {label!r:.60}", _text_cells(column)
        if (odd := numbers_as_text(column)) is not None:
            found.append(f"{place} looks like numbers, but is text because of {odd!r:.30}.")
            at_the_top.append(all(map(_PLAIN_NUMBER.fullmatch, cells[1:])))
        elif cells and all(map(_DATE.fullmatch, cells)):
            found.append(f"{place} has dates such as {cells[0]!r}, which stay text.")
        elif _DATE_COLUMN.search(str(label)) and column.dtype.kind in "if":
            if column.head(_SAMPLE).between(*_SERIAL_DAYS).all():
                found.append(f"{place} may be dates, as a spreadsheet's serial numbers.")
    has_numbers = any(dtype.kind in "if" for dtype in table.dtypes)
    if at_the_top and all(at_the_top) and not has_numbers:
        found.insert(0, "its first row may be units or a second row of the header, not data.")
    return found


def _is_text(column: Any) -> bool:
    """Before pandas 3, text has the type of any object."""
    from pandas.api.types import infer_dtype

    return bool(infer_dtype(column) == "string")


def _text_cells(column: Any) -> list[str]:
    return column.head(_SAMPLE).dropna().astype(str).tolist() if column.dtype.kind == "O" else []


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()
