import typer

from covey._cli.options import ConfigOption, StoreOption
from covey._cli.output import JsonFlag, print_json, print_table, stdout_reserved
from covey._config.project import Project
from covey._threads import blocking

agent_app = typer.Typer(help="Look at agents.", no_args_is_help=True)


@agent_app.command("list")
def list_agents(
    config: ConfigOption = None, store: StoreOption = None, as_json: JsonFlag = False
) -> None:
    """List the agents in the file, with their models, groups, tools and memory."""
    from covey._serve import status

    with stdout_reserved(as_json):
        project = Project.read(config, store=store)
        agents = blocking(status.list_agents(project))
    if as_json:
        print_json(agents)
        return
    for agent in agents:
        agent["groups"] = [f"{name} ({state})" for name, state in agent["groups"].items()]
    lists = ["groups", "tools", "memory"]
    rows = ([a["name"], a["model"], *(", ".join(a[key]) for key in lists)] for a in agents)
    print_table(["agent", "model", *lists], rows)


def register(app: typer.Typer) -> None:
    app.add_typer(agent_app, name="agent")
