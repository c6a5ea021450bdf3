"""The .ipynb file: writing it, finished or not, and reading one that is to be continued."""

import ast
import contextlib
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError, describe
from covey._files import read_text, write_atomically
from covey.notebook._data import DATA_SUFFIXES, checksum_of, unpacked_name
from covey.notebook._job import Earlier, Source
from covey.notebook._text_file import require_within_limit

Json = dict[str, Any]

_MAX_NOTEBOOK_BYTES = 200_000_000
_BANNER_ID = "covey-unfinished"
_UNFINISHED = re.compile(r"\.unfinished(-\d+)?$")
_KERNEL = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


def as_markdown(text: str) -> str:
    """Escape text, so that none of it turns into Markdown or mathematics.

    Args:
        text: The user's or a model's text.

    Returns:
        One line, in which nothing is markup.
    """
    return re.sub(r"([\\`*_\[\]<>#$&~|])", r"\\\1", " ".join(text.split()))


def files_folder(out: Path) -> Path:
    """Name the folder for the files that a notebook's cells write.

    Args:
        out: The notebook.

    Returns:
        A folder beside it.
    """
    return out.with_name(f"{out.stem}_files")


def write_notebook(path: Path, cells: Sequence[Json], metadata: Json) -> None:
    """Replace a notebook in one step.

    Args:
        path: The file.
        cells: In the notebook format. Each that lacks an id of its own is given one.
        metadata: The notebook's, to which the kernel's name is added if it has none.

    Raises:
        UsageError: The file cannot be written.
    """
    import nbformat

    used = {cell.get("id") for cell in cells}
    spare = (name for n in itertools.count() if (name := f"cell-{n}") not in used)
    by_id: dict[str, Json] = {}
    for cell in cells:
        name = cell["id"] if cell.get("id") and cell["id"] not in by_id else next(spare)
        by_id[name] = cell | {"id": name}
    notebook = {"cells": list(by_id.values()), "metadata": _KERNEL | metadata}
    whole = notebook | {"nbformat": 4, "nbformat_minor": 5}
    nbformat.validate(whole)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(whole), indent=1) + b"\n")


class Draft:
    """A run's unfinished notebook, saved as NAME.unfinished.ipynb.

    It overwrites a file only if this same run wrote it, and nobody has edited it since.
    """

    def __init__(self, out: Path, run_id: str) -> None:
        self._out, self._run_id = out, run_id

    def write(self, cells: Sequence[Json], metadata: Json, why: str) -> Path:
        """Write the cells under a notice that they are unfinished.

        Args:
            cells: In the notebook format.
            metadata: The notebook's.
            why: Why it is unfinished.

        Returns:
            The file.

        Raises:
            UsageError: It cannot be written.
        """
        notice = (
            f"# Unfinished\n\n**This notebook did not reach its goal:** {as_markdown(why)}\n\n"
            "Its cells ran one by one, and have not passed the final run in a fresh kernel."
        )
        cells = [
            {"cell_type": "markdown", "id": _BANNER_ID, "metadata": {}, "source": notice},
            *cells,
        ]
        mark = {"status": "unfinished", "run_id": self._run_id, "digest": _digest(cells)}
        free = (p for p in _draft_names(self._out) if not (p.exists() or files_folder(p).exists()))
        path = self._own() or next(free)
        write_notebook(path, cells, metadata | {"covey": mark})
        return path

    def outputs(self) -> dict[str, list[Json]]:
        """Read back what an earlier process of this run wrote.

        Returns:
            The outputs in the notebook format, by their cell's code.
        """
        cells = _peek(path).get("cells", ()) if (path := self._own()) else ()
        return {_source(cell): cell["outputs"] for cell in cells if "outputs" in cell}

    def remove(self) -> None:
        """Remove it and its files, now that the finished notebook has all that it had."""
        if path := self._own():
            shutil.rmtree(files_folder(path), ignore_errors=True)
            path.unlink()

    def _own(self) -> Path | None:
        for path in drafts_of(self._out):
            with contextlib.suppress(KeyError, TypeError):
                notebook = _peek(path)
                mark = notebook["metadata"]["covey"]
                if (mark["run_id"], mark["digest"]) == (self._run_id, _digest(notebook["cells"])):
                    return path
        return None


def drafts_of(out: Path) -> list[Path]:
    """List unfinished notebooks.

    Args:
        out: The notebook that is due.

    Returns:
        Those of every run that was to write it.
    """
    beside = out.parent.glob("*.unfinished*.ipynb")
    return sorted(
        path for path in beside if path != out and finished_name(path) == finished_name(out)
    )


def finished_name(path: Path) -> Path:
    """Name the finished notebook.

    Args:
        path: Any notebook.

    Returns:
        The one that it was to be, if it is unfinished; otherwise itself.
    """
    return path.with_name(f"{_UNFINISHED.sub('', path.stem)}{path.suffix}")


def _draft_names(out: Path) -> Iterator[Path]:
    stem = finished_name(out).stem
    yield out.with_name(f"{stem}.unfinished.ipynb")
    yield from (out.with_name(f"{stem}.unfinished-{n}.ipynb") for n in itertools.count(2))


def _peek(path: Path) -> Json:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Json)
    except (OSError, msgspec.DecodeError):
        return {}


def _source(cell: Json) -> str:
    return "".join(cell["source"])  # Jupyter saves a list of lines


def _digest(cells: Sequence[Json]) -> str:
    return hashlib.sha256(msgspec.json.encode(list(map(_source, cells)))).hexdigest()[:16]


def read_earlier(path: Path) -> Earlier:
    """Read a notebook that is to be continued.

    Args:
        path: The file.

    Returns:
        Its cells and metadata, without outputs or any notice that it is unfinished.

    Raises:
        UsageError: It is missing, or is not a Python notebook.
    """
    import nbformat

    text = read_text(path, max_bytes=_MAX_NOTEBOOK_BYTES)
    try:
        given = msgspec.json.decode(text, type=Json)
        if given.get("nbformat") != 4:
            raise ValueError("it is not in format 4")
        cells = [
            cell | {"source": _source(cell)} | _no_outputs(cell)
            for cell in given["cells"]
            if not (cell.get("id") == _BANNER_ID and _source(cell).startswith("# Unfinished"))
        ]
        metadata = {key: value for key, value in given["metadata"].items() if key != "covey"}
        # Ids come with format 4.5, and are put right when the notebook is written.
        bare = [{key: value for key, value in cell.items() if key != "id"} for cell in cells]
        nbformat.validate({"cells": bare, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})
    except (ValueError, KeyError, TypeError, AttributeError, nbformat.ValidationError) as error:
        why = describe(error).partition("\n")[0]
        raise UsageError(f"{path}: is not a Jupyter notebook ({why:.200}).") from None
    if (language := metadata.get("language_info", {}).get("name", "python")) != "python":
        raise UsageError(f"{path}: is in {language}, and covey writes Python.")
    return Earlier(str(path.parent.resolve() / path.name), cells, metadata)


def _no_outputs(cell: Json) -> Json:
    return {"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {}


def has_one_of(path: Path, *versions: Sequence[Json]) -> bool:
    """Tell whether replacing a notebook would lose nothing that a person wrote.

    Args:
        path: The notebook.
        *versions: Lists of cells that covey knows of.

    Returns:
        Whether it is absent, or its cells are one of those lists, outputs aside.
    """
    try:
        return not path.exists() or _digest(read_earlier(path).cells) in map(_digest, versions)
    except UsageError:
        return False


def sources_of(earlier: Earlier) -> list[Source]:
    """Find the data that a notebook's cells read. A person may have added or renamed some.

    Args:
        earlier: The notebook.

    Returns:
        Each data file that exists, and whose name is written out in a call such as `read_csv`.

    Raises:
        UsageError: One is too large.
    """
    read: dict[str, dict[str, str]] = {}
    written = set()
    for tree in _parsed(earlier):
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            function = ast.unparse(call.func).rpartition(".")[2]
            if (name := _file_named(call)) and function.startswith("to_") and name not in read:
                written.add(name)
            elif name and function.startswith("read_") and name not in written:
                read.setdefault(name, {})
        for line in tree.body:
            match line:
                case ast.Assign([ast.Name(variable)], value):
                    nodes = list(ast.walk(value))
                    files = [_file_named(node) for node in nodes if isinstance(node, ast.Call)]
                    names = {node.id for node in nodes if isinstance(node, ast.Name)}
                    if names == {"pd"} and (name := next((f for f in files if f in read), None)):
                        read[name][variable] = ast.unparse(value)
    sources = []
    for name, tables in read.items():
        # Hidden files hold keys and settings. A notebook from elsewhere gets them only if given.
        if any(part.startswith(".") and part != ".." for part in Path(name).parts):
            continue
        if os.path.isfile(path := Path(earlier.path).parent / name):  # noqa: PTH113 - any string
            require_within_limit(path)
            sources.append(
                Source(str(path.resolve()), name, tables, checksum_of(path), loaded=True)
            )
    return sources


def variables_of(earlier: Earlier) -> set[str]:
    """Find the variables that a new table must not take.

    Args:
        earlier: The notebook.

    Returns:
        Every name that its cells use or assign.
    """
    nodes = (node for tree in _parsed(earlier) for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _parsed(earlier: Earlier) -> Iterator[ast.Module]:
    for cell in earlier.cells:
        if cell["cell_type"] == "code":
            with contextlib.suppress(SyntaxError, ValueError):  # running it gives the error
                yield ast.parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", cell["source"]))


def _file_named(call: ast.Call) -> str | None:
    match call.args:
        case [ast.Constant(str(name)), *_] if unpacked_name(name).suffix.lower() in DATA_SUFFIXES:
            return os.path.normpath(name)
    return None
