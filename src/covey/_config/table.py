"""A TOML table that knows where it is, so that every complaint names the place and the fix."""

import contextlib
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from covey._errors import UsageError, suggest
from covey._files import is_deeper_than, pasting_fixes, read_text

T = TypeVar("T")

MAX_FILE_BYTES = 2_000_000
NOT_USED = "is not used by covey"
_MAX_PATH_CHARS = 4096
_MAX_DEPTH = 100
# tomllib takes time and memory by the square of a dotted key's parts, so this is looked for first.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{_MAX_DEPTH}}}"""
)

_log = logging.getLogger("covey")
_KINDS = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "a table",
}


class PlacedError(UsageError):
    """An error whose message already names its file."""


def shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


class Table:
    def __init__(self, data: Mapping[str, Any], file: Path, place: str = "") -> None:
        self.data = data
        self.file = file
        self.place = place

    @classmethod
    def read(cls, file: Path) -> "Table":
        text = read_text(Path(shown(file)), max_bytes=MAX_FILE_BYTES)
        too_deep = PlacedError(f"{shown(file)}: is nested deeper than {_MAX_DEPTH} levels.")
        if _LONG_KEY.search(text):
            raise too_deep
        try:
            data = tomllib.loads(text)
        except ValueError as error:
            hints = "".join(f" {hint}" for hint in pasting_fixes(text))
            raise PlacedError(f"{shown(file)}: is not valid TOML: {error}.{hints}") from None
        except RecursionError:
            raise too_deep from None
        if is_deeper_than([data], _MAX_DEPTH):
            raise too_deep
        return cls(data, file)

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def _placed(self, message: object) -> str:
        return ": ".join(filter(None, [shown(self.file), self.place, str(message)]))

    def error(self, message: object) -> UsageError:
        return PlacedError(self._placed(message))

    def warn(self, message: str) -> None:
        _log.warning("%s", self._placed(message))

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add this file and table to the message of any `UsageError` raised inside."""
        try:
            yield
        except PlacedError:
            raise
        except UsageError as error:
            raise self.error(error) from error.__cause__

    def allow(self, known: Collection[str], unused: Mapping[str, str] | None = None) -> None:
        """Refuse unknown keys. `unused` ones come from other programs' files, and only warn."""
        for key in self.data:
            if unused and key in unused:
                self.warn(f'"{key}" {unused[key]}.')
            elif key not in known:
                raise self.error(f'no key "{key}". {suggest(key, known)}')

    def get(self, key: str, kind: type[T], default: T) -> T:
        value = self.data.get(key, default)
        if key in self.data and type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(f"{key} must be {_KINDS[kind]}, but is {value!r:.80}.")
        return value  # type: ignore[no-any-return]

    def text(self, key: str) -> str:
        if not (value := self.get(key, str, "")).strip():
            raise self.error(f'{key} is missing. Add {key} = "...".')
        return value

    def texts(self, key: str) -> list[str]:
        values = self.get(key, list, [])
        if not all(isinstance(value, str) for value in values):
            raise self.error(f"{key} must be a list of text in quotes, but is {values!r:.80}.")
        return values

    def inside(self, data: Mapping[str, Any], place: str) -> "Table":
        return Table(data, self.file, f"{self.place}: {place}" if self.place else place)

    def table(self, key: str) -> "Table":
        return self.inside(self.get(key, dict, {}), key)

    def tables(self, key: str, each: str) -> list["Table"]:
        """A list of tables, each placed by its name. A bare name stands for `{name = ...}`."""
        if isinstance(self.data.get(key), dict):
            raise self.error(f"{key} is a list of tables. Write its header with two brackets.")
        found = []
        for number, item in enumerate(self.get(key, list, []), 1):
            data = {"name": item} if isinstance(item, str) else item
            if not isinstance(data, dict):
                raise self.error(f"{key} must hold tables, but one is {item!r:.80}.")
            name = data.get("name")
            found.append(self.inside(data, f'{each} "{name}"' if name else f"{each} {number}"))
        return found

    def path(self, key: str) -> Path:
        """A path, which is relative to the file that names it."""
        text = self.text(key).replace("\\", "/")
        if "\0" in text or len(text) > _MAX_PATH_CHARS:
            raise self.error(f"{key} cannot be a path: {text!r:.80}.")
        # Path.expanduser would raise for an unknown user.
        return (self.file.parent / os.path.expanduser(text)).absolute()  # noqa: PTH111

    def text_or_file(self, key: str) -> str:
        """The value of `key`, or the content of the file that `key_path` names."""
        if f"{key}_path" not in self.data:
            return self.get(key, str, "")
        if key in self.data:
            raise self.error(f"give {key} or {key}_path, not both.")
        with self.locating_errors():
            text = read_text(self.path(f"{key}_path"), max_bytes=MAX_FILE_BYTES)
        return text.replace("\r\n", "\n").strip()
