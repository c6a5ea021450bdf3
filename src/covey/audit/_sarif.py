"""SARIF 2.1.0, which code scanning shows beside the lines of a file."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from covey._trace.json_file import Place
from covey.audit._json import pretty


class Sarif:
    """The results of one run of covey."""

    def __init__(self) -> None:
        self._rules: dict[str, Any] = {}
        self._results: list[dict[str, Any]] = []
        self._uris: dict[Path, str] = {}

    def add(
        self, rule: str, about: str, level: str, text: str, name: str, place: Place | None
    ) -> dict[str, Any]:
        """Add a result.

        Args:
            rule: The id of its rule.
            about: What the rule says.
            level: "error", "warning" or "note".
            text: The message.
            name: What the result is about, such as a case's event.
            place: Where that is. Code scanning shows only results that have a place.

        Returns:
            The result, to which more properties may be added.
        """
        self._rules[rule] = {"id": rule, "shortDescription": {"text": about}}
        location: dict[str, Any] = {"logicalLocations": [{"fullyQualifiedName": name}]}
        if place:
            if place.file not in self._uris:
                self._uris[place.file] = _uri(place.file)
            location["physicalLocation"] = {
                "artifactLocation": {"uri": self._uris[place.file]},
                "region": {"startLine": place.line},
            }
        result = {
            "ruleId": rule,
            "level": level,
            "message": {"text": text},
            "locations": [location],
        }
        self._results.append(result)
        return result

    def content(self) -> bytes:
        """The file."""
        driver = {"name": "covey", "rules": list(self._rules.values())}
        run = {"tool": {"driver": driver}, "results": self._results}
        schema = "https://json.schemastore.org/sarif-2.1.0.json"
        return pretty({"$schema": schema, "version": "2.1.0", "runs": [run]})


def _uri(path: Path) -> str:
    """Relative to the repository's root, where code scanning looks, or else to this folder."""
    whole, here = path.resolve(), Path.cwd()
    root = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
    if not whole.is_relative_to(root):
        return whole.as_uri()
    return quote(os.fsencode(whole.relative_to(root)))
