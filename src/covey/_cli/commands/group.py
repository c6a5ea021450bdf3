import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey._cli.locating import locate_group
from covey._cli.options import ConfigOption, GroupArgument, StoreOption
from covey._cli.output import (
    JsonFlag,
    OutOption,
    local_time,
    print_json,
    print_table,
    say,
    stdout_reserved,
)
from covey._cli.running import print_usage
from covey._config.project import FILE_NAME, Project, find_config
from covey._config.table import shown
from covey._errors import UsageError
from covey._files import write_atomically
from covey._report.captions import brief
from covey._threads import blocking

if TYPE_CHECKING:
    from covey._config.editing import Editor

group_app = typer.Typer(help="List, make, change and look at groups.", no_args_is_help=True)
add_app = typer.Typer(help="Add to a group.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]
MemberArgument = Annotated[str, typer.Argument(metavar="MEMBER", help="The member's name.")]
DescriptionOption = Annotated[
    str | None, typer.Option("--description", help="What the group is for.")
]
PatternOption = Annotated[
    str | None, typer.Option("--pattern", help="The pattern's type, such as voting.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a key, such as pattern.quorum=2. KEY= removes it. Repeat for more.",
    ),
]


def _editor(config: Path | None) -> "Editor":
    from covey._config.editing import Editor

    return Editor(find_config(config) or Path(FILE_NAME).absolute())


def _apply(
    editor: "Editor",
    name: str,
    description: str | None,
    pattern: str | None,
    settings: list[str] | None,
) -> None:
    from covey._config.editing import value_of

    if description is not None:
        editor.set(name, "description", description)
    if pattern is not None:
        editor.set_pattern_type(name, pattern)
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise UsageError(f'--set takes KEY=VALUE, such as pattern.quorum=2, not "{setting}".')
        editor.set(name, key.strip(), value_of(value) if value else None)


def _require_terminal(instead: str) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError(f"There is no terminal to ask on. Pass {instead}.")


def _save(editor: "Editor", done: str) -> None:
    for module in editor.save():
        say(f"Wrote {shown(module)}.")
    say(f"{done} in {shown(editor.file)}.")


@group_app.command("list")
def list_groups(config: ConfigOption = None, as_json: JsonFlag = False) -> None:
    """List the groups in the file."""
    from covey._serve import status

    with stdout_reserved(as_json):
        groups = status.list_groups(Project.read(config).groups)
    if as_json:
        print_json(groups)
        return
    rows = ([g["name"], g["pattern"], ", ".join(g["members"]), g["description"]] for g in groups)
    print_table(["group", "pattern", "members", "description"], rows)


@group_app.command()
def create(
    name: Annotated[
        str | None, typer.Argument(metavar="GROUP", help="The new group's name.")
    ] = None,
    template: Annotated[
        Path | None,
        typer.Option(
            "--from", help="Copy the groups of this TOML file. Its Python modules are imported."
        ),
    ] = None,
    member: Annotated[
        list[str] | None,
        typer.Option(metavar="MEMBER", help="An agent or group in the file. Repeat for more."),
    ] = None,
    pattern: PatternOption = None,
    description: DescriptionOption = None,
    settings: SetOption = None,
    config: ConfigOption = None,
) -> None:
    """Add a group to the file: from a template, from options, or by answering questions."""
    editor, instead = _editor(config), "--from FILE, or GROUP --pattern TYPE --member NAME"
    if template is not None:
        name = editor.add_from(template, name)[0]
    elif name and member:
        editor.add_group({"name": name, "pattern": {"type": "round_robin"}})
    elif member or pattern or description or settings:
        raise UsageError(f"A group needs a name and members. Pass {instead}.")
    else:
        _require_terminal(instead)
        from covey._cli.builder import build

        made = build(editor, name)
        say(f'Created "{made}" in {shown(editor.file)}.' if made else "Nothing was changed.")
        return
    for each in member or ():
        editor.add_member(name, each, {})
    _apply(editor, name, description, pattern, settings)
    _save(editor, f'Created "{name}"')


@add_app.command("member")
def add_member(
    group: NameArgument,
    name: MemberArgument,
    role: Annotated[
        str | None, typer.Option(help="regular, supervisor, specialist or observer.")
    ] = None,
    domain: Annotated[
        str | None, typer.Option(help="A specialist's field, such as billing.")
    ] = None,
    capabilities: Annotated[
        str | None, typer.Option(help="What it is good at, separated by commas.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(help="The instructions of a new agent.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model of a new agent, as provider:name.")
    ] = None,
    config_path: Annotated[
        str | None, typer.Option(help="A TOML file that defines a new agent.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Add a member to a group: an existing agent or group, or a new agent."""
    keys: dict[str, Any] = {
        "role": role,
        "domain": domain,
        "capabilities": [part.strip() for part in (capabilities or "").split(",") if part.strip()],
        "instructions": instructions,
        "model": model,
        "config_path": config_path,
    }
    editor = _editor(config)
    editor.add_member(group, name, {key: value for key, value in keys.items() if value})
    _save(editor, f'Added "{name}" to "{group}"')


@group_app.command()
def edit(
    name: NameArgument,
    description: DescriptionOption = None,
    pattern: PatternOption = None,
    settings: SetOption = None,
    remove_member: Annotated[
        list[str] | None,
        typer.Option(metavar="MEMBER", help="Remove this member. Repeat for more."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Change a group, by options or by answering questions. Comments in the file are kept."""
    editor = _editor(config)
    editor.group(name)
    if description is None and not (pattern or settings or remove_member):
        _require_terminal("--description, --pattern, --set KEY=VALUE or --remove-member")
        from covey._cli.builder import revise

        saved = revise(editor, name)
        say(f'Changed "{name}" in {shown(editor.file)}.' if saved else "Nothing was changed.")
        return
    for each in remove_member or ():
        editor.remove_member(name, each)
    _apply(editor, name, description, pattern, settings)
    _save(editor, f'Changed "{name}"')


@group_app.command()
def status(
    name: NameArgument,
    limit: Annotated[int, typer.Option(min=1, help="How many recent runs to show.")] = 10,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a group's members, pattern state, sources, recent runs and their usage."""
    from covey._runtime import Usage
    from covey._serve.status import group_status

    with stdout_reserved(as_json):
        project = Project.read(config, store=store)
        found = blocking(group_status(project, name, recent=limit))
    if as_json:
        print_json(found)
        return
    say(f"{name} ({found['pattern']}) {found['description']}".strip(), "bold")
    state = dict(found["state"])
    watch, fired = state.pop("watch", {}), state.pop("trigger_history", [])[-limit:]
    state |= {key: local_time(watch[key]) for key in ("last_check", "last_activity") if watch}
    tables = {
        ("member", "role", "state", "model", "capabilities"): [
            [*list(m.values())[:-1], ", ".join(m["capabilities"])] for m in found["members"]
        ],
        ("state", "value"): [[key, brief(value)] for key, value in state.items()],
        ("fired", "triggers", "woke", "run"): [
            [local_time(f["time"]), ", ".join(f["triggers"]), f["agent"], f["run_id"]]
            for f in fired
        ],
        ("source", "queued", "dropped"): [list(source.values()) for source in found["sources"]],
        ("run", "status", "started", "message"): [
            [r["run_id"], r["status"], local_time(r["started"]), brief(r["message"])[:60]]
            for r in found["runs"]
        ],
    }
    for columns, rows in tables.items():
        if rows:
            say()
            print_table(columns, rows)
    say("\nUsed by those runs:" if found["runs"] else "\nIt has no runs yet.")
    if found["usage"]:
        print_usage({agent: Usage(**used) for agent, used in found["usage"].items()})


@group_app.command()
def export(
    name: NameArgument,
    out: OutOption = None,
    config: ConfigOption = None,
) -> None:
    """Write a group as one file, with its agents, prompts and Python modules inside."""
    from covey._config import exporting

    with stdout_reserved():
        project = Project.read(config)
    text = exporting.export(project, name)
    if out is None:
        sys.stdout.buffer.write(text.encode())
    else:
        write_atomically(out, text)
        say(f"Wrote {out}.")


@group_app.command()
def pause(
    group: GroupArgument,
    member: MemberArgument,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Leave a member out of the runs that start from now on."""
    locate_group(group, config, store).group.pause_member(member)
    say(f'"{member}" is paused.')


@group_app.command()
def resume(
    group: GroupArgument,
    member: MemberArgument,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Bring a paused member back."""
    locate_group(group, config, store).group.resume_member(member)
    say(f'"{member}" is active.')


@group_app.command(context_settings={"ignore_unknown_options": True})
def metric(
    group: GroupArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The metric's name.")],
    value: Annotated[float, typer.Argument(metavar="VALUE", help="Its latest value.")],
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Report a metric's latest value to a sleeptime group."""
    locate_group(group, config, store).group.report_metric(name, value)


def register(app: typer.Typer) -> None:
    group_app.add_typer(add_app, name="add")
    app.add_typer(group_app, name="group")
