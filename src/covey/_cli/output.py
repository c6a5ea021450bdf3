"""Printing. Whatever came from a user, a model or a tool stays text, whatever it holds."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from covey._files import require_writable, write_atomically

if TYPE_CHECKING:
    from rich.console import Console

FOUND_SOMETHING, BAD_USAGE, WAITING = 1, 2, 3
# In a command's `ctx.meta`: by parameter, the flag and the path of each file that it will write.
OUTPUTS = "covey.outputs"
# Fitting a table to the screen takes about a millisecond a row.
_MOST_ROWS_FITTED = 500


def _writable(ctx: typer.Context, param: typer.CallbackParam, path: Path | None) -> Path | None:
    if path is not None:
        require_writable(path)
        ctx.meta.setdefault(OUTPUTS, {})[param.name] = param.opts[0], path
    return path


def output_file(*flags: str, help: str) -> Any:
    """An option that names a file to write. A bad name is refused before any work is done."""
    return typer.Option(*flags, metavar="FILE", help=help, callback=_writable)


JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
HtmlOption = Annotated[Path | None, output_file("--html", help="Also write a self-contained page.")]
JunitOption = Annotated[Path | None, output_file("--junit", help="Also write JUnit XML.")]
OutOption = Annotated[Path | None, output_file("--out", "-o", help="Write the result here.")]

# Escape codes and the characters that reorder text could redraw what a person is about to approve.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


class LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


@functools.cache
def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(
    text: object = "", style: str | None = None, *, stderr: bool = False, end: str = "\n"
) -> None:
    console(stderr=stderr).print(harmless(text), style=style, end=end)


def print_json(value: Any) -> None:
    try:
        text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    except UnicodeEncodeError:  # the name of a file need not be UTF-8
        text = json.dumps(msgspec.to_builtins(value), indent=2)
    data = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(data + b"\n")
    sys.stdout.buffer.flush()


def local_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


def save_page(path: Path, page: str) -> None:
    write_atomically(path, page)
    say(f"Page: {path}", stderr=True)


@contextlib.contextmanager
def stdout_reserved(wanted: bool = True) -> Iterator[None]:
    """Send what users' code and its subprocesses print to standard error, to keep JSON alone."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    if len(rows) > _MOST_ROWS_FITTED:
        _print_unfitted([columns, *rows])
        return
    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in columns:
        table.add_column(Text(harmless(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    screen = console()
    if not screen.is_terminal:  # a pipe has no width, and a folded id cannot be searched for
        screen.width = 10_000
    screen.print(table, soft_wrap=False)


def _print_unfitted(rows: Sequence[Sequence[object]]) -> None:
    lines = [[harmless(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    console().out("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


@contextlib.contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Call what it gives with the count done."""
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    screen = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(escape(harmless(label)), total=total)
        yield lambda done: bar.update(task, completed=done)
