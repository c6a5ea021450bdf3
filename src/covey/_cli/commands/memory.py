from pathlib import Path
from typing import Annotated

import msgspec
import typer

from covey._cli.locating import open_runs
from covey._cli.options import ConfigOption, FactOption, StoreOption, read_facts
from covey._cli.output import JsonFlag, local_time, print_json, print_table, say, stdout_reserved
from covey._config.project import Project, find_config
from covey._report.captions import brief
from covey._runtime import GroupMemory, group_spec, spec_of

memory_app = typer.Typer(help="Read and share memory blocks.", no_args_is_help=True)

LabelArgument = Annotated[str, typer.Argument(metavar="LABEL", help="The block's label.")]
OwnerOption = Annotated[
    str | None, typer.Option(help="The agent or group that owns it, if several have this label.")
]
ConversationOption = Annotated[
    str | None, typer.Option(help="For a block that each conversation has a copy of: which one.")
]


def _memory(config: Path | None, store: Path | None, *, writing: bool = False) -> GroupMemory:
    if find_config(config) is None:
        return GroupMemory(open_runs(config, store), [])
    with stdout_reserved():
        project = Project.read(config, store=store)
    opened = project.open_service(create=writing)
    groups = [group_spec(group) for group in project.groups.values()]
    members = [agent for group in groups for agent in group.everyone.values()]
    return GroupMemory(opened, [*groups, *members, *map(spec_of, project.every_agent())])


@memory_app.command("list")
def list_blocks(
    conversation: ConversationOption = None,
    fact: FactOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the blocks, with their owners and whom they are shared with."""
    memory = _memory(config, store)
    listed = list(
        zip(
            memory.blocks(conversation=conversation, facts=read_facts(fact)),
            memory.shares(conversation=conversation),
            strict=True,
        )
    )
    if as_json:
        print_json([msgspec.structs.asdict(block) | {"shared_with": to} for block, to in listed])
        return
    print_table(
        ["block", "owner", "type", "permission", "revision", "size", "shared with"],
        (
            [
                *(b.label, b.owner, b.memory_type, b.permission, b.revision),
                f"{b.size:,} of {b.char_limit:,}",
                ", ".join(f"{agent} ({permission})" for agent, permission in to.items()),
            ]
            for b, to in listed
        ),
    )


@memory_app.command()
def show(
    label: LabelArgument,
    owner: OwnerOption = None,
    conversation: ConversationOption = None,
    fact: FactOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print what a block holds."""
    block = _memory(config, store).read(
        label, owner=owner, conversation=conversation, facts=read_facts(fact)
    )
    if as_json:
        print_json(block)
    else:
        say(block.content)


@memory_app.command()
def share(
    label: LabelArgument,
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The agent that gets access.")],
    permission: Annotated[str, typer.Option(help="What the agent may do with it.")] = "read_only",
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop sharing it.")] = False,
    owner: OwnerOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
) -> None:
    """Share a block with an agent, from its next run on."""
    memory = _memory(config, store, writing=True)
    if revoke:
        memory.unshare(label, agent, owner=owner)
    else:
        memory.share(label, agent, permission=permission, owner=owner)
    say(f'"{label}" is {"no longer" if revoke else "now"} shared with "{agent}".')


@memory_app.command()
def history(
    label: LabelArgument,
    owner: OwnerOption = None,
    conversation: ConversationOption = None,
    fact: FactOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List every write to a block: who made it, and in which run."""
    writes = _memory(config, store).history(
        label, owner=owner, conversation=conversation, facts=read_facts(fact)
    )
    if as_json:
        print_json(writes)
        return
    rows = (
        [w.revision, local_time(w.time), w.agent, w.run_id, w.action, brief(w.text)] for w in writes
    )
    print_table(["revision", "when", "who", "run", "action", "text"], rows)


def register(app: typer.Typer) -> None:
    app.add_typer(memory_app, name="memory")
