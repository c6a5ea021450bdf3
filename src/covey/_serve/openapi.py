"""The OpenAPI description, made from the types that the routes themselves decode and encode."""

import importlib.metadata
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from covey._serve.wire import Endpoint, Refused

_TEXT = {"type": "string"}


def describe(endpoints: Sequence[Endpoint], base_path: str, requires_login: bool) -> dict[str, Any]:
    types = [Refused, *dict.fromkeys(t for e in endpoints for t in (e.takes, e.gives) if t)]
    listed, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"text/plain" if kind is str else "application/json": {"schema": schema}}
        for kind, schema in zip(types, listed, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        given = content.get(endpoint.gives, {})
        if endpoint.streams:
            given = {**given, "text/event-stream": {"schema": _TEXT}}
        operation = paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = {
            "operationId": endpoint.handle.__name__,
            "summary": endpoint.summary,
            "parameters": _parameters(endpoint),
            "responses": {
                "2XX": {"description": "Done or accepted", "content": given},
                "default": {"description": "Refused", "content": content[Refused]},
            },
        }
        if endpoint.open_to == "anyone":
            operation["security"] = []
        if endpoint.open_to == "operators":
            operation["description"] = "For operators only."
        if endpoint.takes:
            operation["requestBody"] = {"content": content[endpoint.takes]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "covey", "version": importlib.metadata.version("covey")},
        "servers": [{"url": base_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if requires_login else [],
    }


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    return in_path + [
        {
            "name": name.removeprefix("?"),
            "in": "query" if name.startswith("?") else "header",
            "description": meaning,
            "schema": _TEXT,
        }
        for name, meaning in endpoint.options.items()
    ]
