"""A notebook's cells, and what running one did."""

import base64
import dataclasses
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from covey.notebook._numbers import numbers_in

MAX_CELL_CHARACTERS = 8000
_TEXT_KEPT = 2000
_NUMBERS_KEPT = 1000
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|covey-\w{8}|ipykernel_\d+")
_FIGURE = re.compile(r"<Figure size .*?>")
_ROW_LABEL = re.compile(r"^\d+(?=  )", re.MULTILINE)

Output = dict[str, Any]


class CellResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What running a cell did, in bounded size. Journals hold these field names.

    Attributes:
        error: Why it failed, if it did.
        text: Its text output, without the middle if that is long.
        numbers: The numbers that appear only in the part of `text` that was cut.
        plots: How many pictures it showed.
        digest: A hash of its whole text, to notice a different output in the final run.
        variables: A description of the newest variables, and of the step's declared outputs.
        functions: The signatures of those that cells have defined.
        columns: The names and types of each DataFrame's columns.
        rows: How many each input table has now.
        files: The size of each file that cells have written.
        faults: What is wrong with each file of predictions that has a fault.
        has_test_rows: Whether the test table's variable still has the rows of its file.
        tidying: For a table just loaded, code that removes stray spaces and the like.
        doubts: For a table just loaded, warnings of columns that may have the wrong type.
    """

    error: str | None = None
    text: str = ""
    numbers: str = ""
    plots: int = 0
    digest: str = ""
    variables: dict[str, str] = {}
    functions: list[str] = []
    columns: dict[str, str] = {}
    rows: dict[str, int] = {}
    files: dict[str, int] = {}
    faults: dict[str, str] = {}
    has_test_rows: bool = False
    tidying: list[str] = []
    doubts: list[str] = []

    @classmethod
    def of(cls, outputs: Sequence[Output], **fields: Any) -> "CellResult":
        """Summarise a cell's run.

        Args:
            outputs: What it showed, in the notebook format.
            **fields: The fields that do not follow from the outputs.

        Returns:
            The result.
        """
        text = text_of(outputs)
        kept = storable(text)
        shown = set(numbers_in(kept))
        cut = [n for n in numbers_in(text[:100_000]) if n not in shown and len(n) < 40]
        return cls(
            text=kept,
            numbers=" ".join(cut[:_NUMBERS_KEPT]),
            plots=sum(any(k.startswith("image/") for k in o.get("data", ())) for o in outputs),
            digest=digest_of_text(text),
            **fields,
        )


@dataclasses.dataclass
class Cell:
    """An accepted cell. Code has a `result`; prose has none.

    Attributes:
        outputs: From its latest run. They are not in the journal, so no step may depend on them.
        original: The cell as it was in the notebook being continued. It is never changed.
    """

    source: str
    result: CellResult | None = None
    outputs: list[Output] = dataclasses.field(default_factory=list)
    original: dict[str, Any] | None = None

    @property
    def plots(self) -> list[bytes]:
        """The pictures that it showed, as PNG."""
        pictures = (output.get("data", {}).get("image/png") for output in self.outputs)
        return [base64.b64decode(picture) for picture in pictures if picture]

    def quotable(self, text: str | None = None) -> str:
        """Give the output that an answer may take numbers from.

        Args:
            text: Its whole text output, in place of the recorded part.

        Returns:
            That text without figure sizes and the row labels of `head()`, which are not results.
        """
        if text is None:
            text = f"{self.result.text}\n{self.result.numbers}" if self.result else ""
        text = _FIGURE.sub("", text)
        return _ROW_LABEL.sub("", text) if self.source.endswith(".head()") else text


def as_json(cells: Sequence[Cell]) -> list[dict[str, Any]]:
    """Put cells in the notebook format, with the code cells numbered from 1.

    Args:
        cells: The accepted cells.

    Returns:
        A JSON object for each.
    """
    made, count = [], 0
    for cell in cells:
        kind = "markdown" if cell.result is None else "code"
        fields = cell.original or {"cell_type": kind, "metadata": {}, "source": cell.source}
        if cell.result is not None:
            number = {"execution_count": (count := count + 1)}
            outputs = [o | number if "execution_count" in o else o for o in cell.outputs]
            fields = fields | number | {"outputs": outputs}
        made.append(fields)
    return made


def text_of(outputs: Sequence[Output]) -> str:
    """Join the text of a cell's outputs.

    Args:
        outputs: In the notebook format.

    Returns:
        Their text, a line or more for each that has any.
    """
    texts = (_text(each) for each in outputs)
    return "\n".join(text.rstrip() for text in texts if text)


def _text(output: Output) -> str:
    data = output.get("data", {})
    return str(output.get("text") or data.get("text/markdown") or data.get("text/plain") or "")


def digest_of_text(text: str) -> str:
    """Hash an output, leaving out the addresses and folders that differ in every kernel.

    Args:
        text: A cell's text output.

    Returns:
        A short hash.
    """
    return hashlib.sha256(_ADDRESS.sub("", text).encode(errors="replace")).hexdigest()[:16]


def clip(text: str, size: int) -> str:
    """Cut the middle out of a long text.

    Args:
        text: Any text.
        size: How many of its characters to keep.

    Returns:
        Its start and its end, with a note of how much went.
    """
    if len(text) <= size:
        return text
    return f"{text[: size // 2]} [... {len(text) - size:,} characters ...] {text[-(size // 2) :]}"


def storable(text: str, size: int = _TEXT_KEPT) -> str:
    """Make text fit for the journal.

    Args:
        text: Text from a kernel.
        size: How many of its characters to keep.

    Returns:
        It clipped, as valid Unicode.
    """
    return clip(text, size).encode(errors="replace").decode()


def headline(error: str) -> str:
    """Shorten an error for a message.

    Args:
        error: An error with its traceback.

    Returns:
        Its first line.
    """
    return storable(error.partition("\n")[0], 300)
