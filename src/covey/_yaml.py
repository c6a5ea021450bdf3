"""Reading a user's YAML file."""

import re
from pathlib import Path
from typing import Any

import yaml

from covey._errors import UsageError
from covey._files import pasting_fixes, read_text

_MAX_BYTES = 200_000
_MAX_DEPTH = 12
# YAML reads 010 as 8, and 1:30 as 90.
_OTHER_BASE = re.compile(r"[-+]?(0\d+|\d+(:[0-5]?\d)+)")


def read_yaml(path: Path) -> dict[Any, Any]:
    text = read_text(path, max_bytes=_MAX_BYTES)
    try:
        _check_structure(text, path)
        data = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        fixes = pasting_fixes(text) + ["Indent with spaces, not tabs."] * ("\t" in text)
        problem = f"{path}: {place}{getattr(error, 'problem', error)}."
        raise UsageError(" ".join([problem, *fixes])) from None
    if not isinstance(data, dict | None):
        raise UsageError(f'{path}: must hold "name: value" entries.')
    return data or {}


def _check_structure(text: str, path: Path) -> None:
    """Refuse what would explode when loaded, and repeated keys, of which YAML keeps the last."""
    open_nodes: list[list[str | None] | None] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        place = f"{path}: line {getattr(event.start_mark, 'line', 0) + 1}"
        if isinstance(event, yaml.AliasEvent):
            raise UsageError(f"{place}: aliases are not read. Write the value out.")
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            if _OTHER_BASE.fullmatch(event.value):
                raise UsageError(
                    f"{place}: {event.value} is not read as a decimal number. "
                    "Write it without a leading zero or a colon, or put text in quotes."
                )
        if isinstance(event, yaml.NodeEvent) and open_nodes:
            if (seen := open_nodes[-1]) is not None:
                value = getattr(event, "value", None)
                if len(seen) % 2 == 0 and value in seen[::2]:
                    raise UsageError(f'{place}: "{value}" is given twice. Keep one.')
                seen.append(value)
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([] if isinstance(event, yaml.MappingStartEvent) else None)
            if len(open_nodes) > _MAX_DEPTH:
                raise UsageError(f"{place}: is nested deeper than {_MAX_DEPTH} levels.")
        elif isinstance(event, yaml.CollectionEndEvent):
            open_nodes.pop()
