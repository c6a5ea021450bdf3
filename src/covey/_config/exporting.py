"""A group as one file that needs no other: what it refers to is written into it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

from covey._config.agents import AGENT_KEYS, AgentSource
from covey._config.memory import block_tables
from covey._config.project import MEMBER_KEYS, Project
from covey._config.table import MAX_FILE_BYTES, Table
from covey._files import read_text
from covey._runtime import Group, group_spec

_TEXTS = ("instructions", "system_prompt", "persona", "content")
_REFERENCE = re.compile(r"([\w./-]+):[\w.]+")


def export(project: Project, name: str) -> str:
    """The group, the groups inside it, and under `[files]` the modules that they name."""
    files: dict[str, str] = {}
    inside = group_spec(project.group(name)).groups()
    groups = [_group(project, project.group(each.name), files) for each in inside]
    document = tomlkit.document()
    document["groups"] = groups
    if files:
        document["files"] = {path: _verbatim(text) for path, text in files.items()}
    return tomlkit.dumps(document)


def _verbatim(text: str) -> Any:
    return tomlkit.string(text, multiline=True) if not text.startswith("\n") else text


def _group(project: Project, group: Group, files: dict[str, str]) -> dict[str, Any]:
    table = project.group_table(group.name)
    data = {key: value for key, value in table.data.items() if key not in ("members", "id")}
    if limits := {**project.top.table("limits").data, **table.table("limits").data}:
        data["limits"] = limits
    if blocks := block_tables(table, "shared_memory"):
        data["shared_memory"] = {label: _inlined(block) for label, block in blocks.items()}
    _collect_modules(data, [table.file.parent], files)
    data["members"] = []
    for member, given in zip(group.members, table.tables("members", "member"), strict=True):
        place = {key: value for key, value in given.data.items() if key in MEMBER_KEYS}
        if isinstance(member.agent, Group):
            place["group"] = member.name
        else:
            place["agent_config"] = _agent(project, project.source_of(member.agent), files)
        data["members"].append(place)
    return data


def _agent(project: Project, source: AgentSource, files: dict[str, str]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for layer in source.layers:
        data |= {key: value for key, value in _inlined(layer).items() if key in AGENT_KEYS}
    for key in ("name", "id"):
        data.pop(key, None)
    model = source.model_table(project.default_model)
    if model and not data.keys() & {"function", "url", "adopt"}:
        data["model"] = dict(model.data)
        if isinstance(replies := model.data.get("replies"), dict):
            data["model"]["replies"] = replies[source.name]
    if blocks := source.block_tables():
        data["memory"] = {label: _inlined(block) for label, block in blocks.items()}
    _collect_modules(data, [layer.file.parent for layer in source.layers], files)
    return data


def _inlined(table: Table) -> dict[str, Any]:
    data = dict(table.data)
    for key in _TEXTS:
        if data.pop(f"{key}_path", None):
            data[key] = table.text_or_file(key)
    return data


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _collect_modules(data: Any, folders: list[Path], files: dict[str, str]) -> None:
    """The modules and scripts that `data` names, and those beside them that they import."""
    wanted: list[str] = []
    for text in _strings(data):
        if (found := _REFERENCE.fullmatch(text)) or text.endswith(".py"):
            name = found[1] if found else text
            wanted += [name] if name.endswith(".py") else _paths_of(name.split("."))
    while wanted:
        path = wanted.pop(0)
        if path not in files and is_module_path(path):
            if beside := next((f / path for f in folders if (f / path).is_file()), None):
                files[path] = read_text(beside, max_bytes=MAX_FILE_BYTES).replace("\r\n", "\n")
                wanted += _imported_by(path, files[path])


def _paths_of(module: list[str]) -> list[str]:
    """Every file that importing it could run."""
    stems = ("/".join(module[: end + 1]) for end in range(len(module)))
    return [path for stem in stems for path in (f"{stem}.py", f"{stem}/__init__.py")]


def _imported_by(path: str, code: str) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError):
        return
    folder = path.split("/")[:-1]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            relative = isinstance(node, ast.ImportFrom) and node.level
            # A script that is named by its path imports from its own folder.
            roots = [path.split("/")[:-relative]] if relative else [[], folder]
            source = getattr(node, "module", None)
            for alias in node.names:
                dotted = f"{source}.{alias.name}" if source else alias.name
                for root in roots:
                    yield from _paths_of([*root, *dotted.split(".")])


def is_module_path(path: str) -> bool:
    """Whether it names a Python file at or below the folder."""
    return re.fullmatch(r"([\w-]+/)*[\w-]+\.py", path) is not None
