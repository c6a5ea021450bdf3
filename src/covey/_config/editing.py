"""Changing a group file. Comments stay, and only a file that loads is ever written."""

import contextlib
import logging
import tomllib
from collections.abc import Iterator, Mapping, MutableMapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT

from covey._config.exporting import export, is_module_path
from covey._config.project import MEMBER_KEYS, Project
from covey._config.table import MAX_FILE_BYTES, Table, shown
from covey._errors import UsageError, suggest
from covey._files import read_text, write_atomically


def value_of(text: str) -> Any:
    """What was typed, as a TOML value if it is one, and otherwise as text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


def _inline(value: Any) -> Any:
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    return value


def _append(owner: MutableMapping[str, Any], key: str, data: Mapping[str, Any]) -> None:
    """Add a table to a list of them, in the form in which the list is written."""
    listed = owner.setdefault(key, tomlkit.aot())
    if not isinstance(listed, AoT):
        listed.append(_inline(data))
        return
    table = tomlkit.table()
    table.update({name: _inline(value) for name, value in data.items() if name != "members"})
    for member in data.get("members", ()):
        _append(table, "members", member)
    table.add(tomlkit.nl())
    listed.append(table)


def _name_of(member: Any) -> str:
    return str(member if isinstance(member, str) else member.get("name", member.get("group")))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class Editor:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._original = self._on_disk()
        if self._original:
            Table.read(file).tables("groups", "group")  # a broken file is refused in plain words
        self._document = tomlkit.parse(self._original.replace("\r\n", "\n"))
        self._modules: dict[Path, str] = {}

    def _on_disk(self) -> str:
        return read_text(self.file, max_bytes=MAX_FILE_BYTES) if self.file.exists() else ""

    def _groups(self) -> dict[str, Any]:
        return {_name_of(group): group for group in self._document.get("groups", ())}

    def group(self, name: str) -> Any:
        if name not in (groups := self._groups()):
            raise UsageError(f'{shown(self.file)}: no group "{name}". {suggest(name, groups)}')
        return groups[name]

    def members(self, group: str) -> list[str]:
        return [_name_of(member) for member in self.group(group).get("members", ())]

    @property
    def has_model(self) -> bool:
        return "model" in self._document

    def known_members(self) -> dict[str, dict[str, Any]]:
        """Each agent and group in the file, with the keys that make it a member of another."""
        plain = self._document.unwrap()
        known: dict[str, dict[str, Any]] = {}
        for member in (m for group in plain.get("groups", ()) for m in group.get("members", ())):
            keys = member.items() if isinstance(member, dict) else ()
            own = {k: v for k, v in keys if k not in MEMBER_KEYS or k == "capabilities"}
            known.setdefault(_name_of(member), own)
        older = [plain["agent"]] if "agent" in plain else []
        known |= {_name_of(agent): {} for agent in (*plain.get("agents", ()), *older)}
        return {name: {"group": name} for name in self._groups()} | known

    def add_group(self, data: Mapping[str, Any]) -> None:
        if data["name"] in self._groups():
            raise UsageError(
                f'{shown(self.file)}: there is a group "{data["name"]}" already. '
                "Change it with `covey group edit`, or choose another name."
            )
        _append(self._document, "groups", data)

    def add_from(self, template: Path, name: str | None = None) -> list[str]:
        """Add a file's groups, under `name` for the first. Gives their names."""
        top = Table.read(template.absolute())
        files = top.table("files")
        data = {key: value for key, value in top.data.items() if key != "files"}
        if "groups" not in data and "pattern" in data:  # one group, without its header
            data = {"groups": [data]}
        groups = Table(data, top.file).tables("groups", "group")
        if not groups:
            raise top.error("has no [[groups]] table.")
        if "files" not in top and (data.keys() - {"groups"} or top.file.parent != self.file.parent):
            groups, files = self._flattened(data, top)
        for path in files.data:
            if not is_module_path(path):
                raise files.error(f'"{path}" must be a .py file at or below this folder.')
            self._modules[self.file.parent / path] = files.get(path, str, "")
        names = [group.text("name") for group in groups]
        names[0] = name or names[0]
        for group, new_name in zip(groups, names, strict=True):
            members = [member.data for member in group.tables("members", "member")]
            self.add_group({**group.data, "name": new_name, "members": members})
        return names

    def _flattened(self, data: dict[str, Any], top: Table) -> tuple[list[Table], Table]:
        """What a template leaves to its own model, agents and folder is written into it."""
        try:
            with _without_warnings():
                project = Project(Table(data, top.file))
        except UsageError:
            if data.keys() - {"groups"}:
                raise
            # It may lean on the file that it is added to, and is checked together with that.
            return Table(data, top.file).tables("groups", "group"), top.table("files")
        exports = [tomllib.loads(export(project, name)) for name in project.groups]
        groups = {group["name"]: group for each in exports for group in each["groups"]}
        files = {path: text for each in exports for path, text in each.get("files", {}).items()}
        return [Table(group, top.file) for group in groups.values()], Table(files, top.file)

    def add_member(self, group: str, name: str, keys: Mapping[str, Any]) -> None:
        """Without keys that define it, `name` is an agent or a group that the file has."""
        if name in self.members(group):
            raise UsageError(f'"{name}" is a member of "{group}" already.')
        known = self.known_members()
        defined = keys.keys() - set(MEMBER_KEYS)
        if not defined and name not in known:
            raise UsageError(
                f'{shown(self.file)}: no agent "{name}". {suggest(name, known)} '
                "To make a new one, pass --instructions or --config-path."
            )
        member = {"name": name, **({} if defined else known[name]), **keys}
        _append(self.group(group), "members", member)

    def remove_member(self, group: str, name: str) -> None:
        if name not in (names := self.members(group)):
            raise UsageError(f'group "{group}": no member "{name}". {suggest(name, names)}')
        listed, index = self.group(group)["members"], names.index(name)
        with self._keeping_comments():
            del listed[index]

    @contextlib.contextmanager
    def _keeping_comments(self) -> Iterator[None]:
        """Comment lines above a header belong, for tomlkit, to the table before; put them back."""
        before = tomlkit.dumps(self._document).splitlines(keepends=True)
        yield
        after = tomlkit.dumps(self._document).splitlines(keepends=True)
        lines = []
        for _, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
            lines += (new := after[new_start:new_end])
            lines += [x for x in before[start:end] if x.lstrip().startswith("#") and x not in new]
        with contextlib.suppress(tomllib.TOMLDecodeError):
            if tomllib.loads("".join(lines)) == tomllib.loads("".join(after)):
                self._document = tomlkit.parse("".join(lines))

    def set(self, group: str, path: str, value: Any) -> None:
        """`path` is dotted, as `pattern.quorum` or `members.NAME.role`. `None` removes the key."""
        table, keys = self.group(group), path.split(".")
        if keys[0] == "members" and len(keys) > 2:
            if keys[1] not in (names := self.members(group)):
                raise UsageError(f'no member "{keys[1]}". {suggest(keys[1], names)}')
            listed, index = table["members"], names.index(keys[1])
            if isinstance(listed[index], str):
                listed[index] = _inline({"name": keys[1]})
            table, keys = listed[index], keys[2:]
        for key in keys[:-1]:
            if key == "pattern" and isinstance(table.get(key), str):
                table[key] = _inline({"type": str(table[key])})
            if key not in table:
                table[key] = tomlkit.inline_table()
            if not isinstance(table := table[key], MutableMapping):
                raise UsageError(f'"{key}" in "{path}" is not a table.')
        with self._keeping_comments():
            if value is not None:
                table[keys[-1]] = _inline(value)
            elif table.pop(keys[-1], None) is None:
                raise UsageError(f'group "{group}" has no key "{path}".')

    def set_pattern_type(self, group: str, kind: str) -> None:
        """The options stay if the type does."""
        old = self.group(group).get("pattern")
        if not isinstance(old, Mapping) or old.get("type") != kind:
            self.set_pattern(group, {"type": kind})

    def set_pattern(self, group: str, pattern: Mapping[str, Any]) -> None:
        """Key by key, so that the comments in its table stay."""
        old = self.group(group).get("pattern")
        for key in list(old) if isinstance(old, Mapping) else ():
            if key not in pattern:
                self.set(group, f"pattern.{key}", None)
        for key, value in pattern.items():
            self.set(group, f"pattern.{key}", value)

    def save(self) -> list[Path]:
        """Gives the modules that it wrote beside the file."""
        text = tomlkit.dumps(self._document).rstrip("\n") + "\n"
        written: list[Path] = []
        try:
            for path, code in self._modules.items():
                if not path.exists():
                    write_atomically(path, code)
                    written.append(path)
                elif read_text(path, max_bytes=MAX_FILE_BYTES).replace("\r\n", "\n") != code:
                    raise UsageError(f"{shown(path)}: differs from the template's. Move it away.")
            Project(Table(tomllib.loads(text), self.file))
            if self._on_disk() != self._original:
                raise UsageError(f"{shown(self.file)}: was changed meanwhile. Try again.")
        except UsageError as error:
            for path in written:
                path.unlink()
            raise UsageError(f"{error}\nNothing was changed.") from None
        write_atomically(
            self.file, text.replace("\n", "\r\n") if "\r\n" in self._original else text
        )
        return written
