"""Where a table lies in a sheet or a CSV file, among titles and empty columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from covey._errors import UsageError

SAMPLE_ROWS = 5000
OTHER_MARK = {".": ",", ",": "."}
SPACES = " \u00a0\u202f"
# A number, by its decimal mark.
NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other}{SPACES}]\d{{3}})+|(?=[{mark}]\d))"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}
_YEAR = re.compile(r"(1[89]|2[01])\d\d")

Row = Sequence[str]


def find_table(place: str, rows: Sequence[Row]) -> tuple[dict[str, Any], int]:
    """Find the table in a file's first rows.

    Args:
        place: What to call the file in an error.
        rows: The rows, as text.

    Returns:
        pandas' options that select the table, and the index of its first row.

    Raises:
        UsageError: There are no rows of data.
    """
    filled = [[n for n, cell in enumerate(row) if cell.strip()] for row in rows]
    if sum(map(bool, filled)) < 2:
        raise UsageError(f"{place}: has no rows of data.")
    reach = Counter(row[-1] for row in filled if row).most_common(1)[0][0]
    header = next(n for n, row in enumerate(filled) if row and row[-1] >= reach)
    options: dict[str, Any] = {"skiprows": header} if header else {}
    if not is_header(rows[header], rows[header + 1 :]):
        options["header"] = None
    used = sorted({n for row in filled[header:] for n in row})
    if len(used) < len(rows[header]):
        options["usecols"] = used
    return options, header


def is_header(row: Row, below: Sequence[Row]) -> bool:
    """Tell whether a table's first row names its columns.

    Args:
        row: The first row.
        below: The rows after it.

    Returns:
        True if it has text. A row of numbers is a header if it starts with an empty cell above a
        column of labels, or if it is a series of years and the rows below are not.
    """
    if not all_numbers(row):
        return True
    below = [each for each in below if any(cell.strip() for cell in each)]
    corner = next((n for n, cell in enumerate(row) if cell.strip()), 0) - 1
    if corner >= 0 and all(len(each) > corner and each[corner].strip() for each in below):
        return True
    return _are_years(row) and not any(map(_are_years, below))


def all_numbers(row: Row) -> bool:
    """Check a row for text.

    Args:
        row: The row's cells.

    Returns:
        Whether every cell that is not empty is a number.
    """
    return all(any(n.fullmatch(cell) for n in NUMBER.values()) for cell in row if cell.strip())


def _are_years(row: Row) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    in_order = sorted(set(cells)) in (cells, cells[::-1])
    return len(cells) > 1 and in_order and all(map(_YEAR.fullmatch, cells))
