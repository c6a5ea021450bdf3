"""A tool's result, as text and files for a model."""

import base64
import contextlib
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._runtime import File, as_text

_TEXT_TYPES = ("text/", "application/json", "application/xml")


def read_result(result: Any) -> Any:
    """All of its parts in order, and then its structured content unless they say the same.

    With images or PDFs among them, it is a list: that text, and then each as a `File`.
    """
    files = [_file_in(part) for part in result.content]
    texts = [
        f"[{file}]" if file else _read_part(part)
        for part, file in zip(result.content, files, strict=True)
    ]
    structured = result.structured_content
    if not any(texts):
        return structured
    if structured is not None and not _says_the_same(texts, structured):
        texts.append(as_text(structured))
    text = "\n".join(texts)
    return [text, *filter(None, files)] if any(files) else text


def _file_in(part: Any) -> File | None:
    """One that covey cannot carry, such as audio or one that is too large, is only named."""
    resource = getattr(part, "resource", None)
    encoded = part.data if part.type == "image" else getattr(resource, "blob", None)
    with contextlib.suppress(UsageError, ValueError):
        name = str(resource.uri).rpartition("/")[2] if resource else None
        if encoded and not (file := File(base64.b64decode(encoded), name=name)).is_text:
            return file
    return None


def _read_part(part: Any) -> str:
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        about = f": {part.description}" if part.description else ""
        return f"[{part.title or part.name}]({part.uri}){about}"
    if part.type != "resource":
        return f"[{part.type} ({getattr(part, 'mime_type', '')}), which cannot be shown]"
    resource = part.resource
    text = getattr(resource, "text", None)
    if text is None and (resource.mime_type or "").startswith(_TEXT_TYPES):
        with contextlib.suppress(ValueError):
            text = base64.b64decode(resource.blob).decode()
    if text is None:
        return f"[{resource.uri} ({resource.mime_type}), which cannot be shown]"
    return f"[{resource.uri}]\n{text}"


def _says_the_same(texts: list[str], structured: Any) -> bool:
    """Servers repeat it as text for older clients. The SDK wraps what is no object in "result"."""
    values = [_parsed(text) for text in texts]
    if structured in values:
        return True
    if not (isinstance(structured, dict) and list(structured) == ["result"]):
        return False
    return any(structured["result"] in (each, *each) for each in (texts, values))


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
