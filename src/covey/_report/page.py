"""The shell that every page shares."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import msgspec

_SHELL = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>covey {kind}</title>
<style>{style}</style>
</head>
<body>
<main><noscript>This page is drawn by its own script. Allow JavaScript to see it.</noscript></main>
<footer>Made by covey {version}. {note}</footer>
<script type="application/json" id="data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def page(kind: str, data: Mapping[str, Any], *parts: str) -> str:
    """Build a page, in which `assets/KIND.js` draws `data` using the scripts named in `parts`.

    Users' text must go only in `data`. The page's policy forbids turning a string into markup.
    """
    return _assembled(kind, data, parts, "", "This file is complete, and loads nothing.")[0]


def live_page(kind: str, *parts: str) -> tuple[str, str]:
    """A page that may ask its own server for data, and the policy for its response's header."""
    text, policy = _assembled(kind, {}, parts, "; connect-src 'self'", "")
    return text, f"{policy}; frame-ancestors 'none'"  # this works only in a header


def _assembled(
    kind: str, data: Mapping[str, Any], parts: Sequence[str], allowed: str, note: str
) -> tuple[str, str]:
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in ("page", *parts, kind))
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        f"base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'{allowed}"
    )
    text = _SHELL.format(
        note=note,
        kind=kind,
        policy=policy,
        style=style,
        script=script,
        version=html.escape(version("covey")),
        data=_embedded(data),
    )
    return text, policy


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _embedded(data: Mapping[str, Any]) -> str:
    """JSON that is safe inside a script element.

    It uses `json`, because msgspec refuses a file name that is not valid Unicode.
    """
    text = json.dumps(msgspec.to_builtins(data), separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")
