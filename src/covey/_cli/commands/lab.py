from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Option

from covey._cli.locating import read_params
from covey._cli.output import JsonFlag, print_json, print_table, say, stdout_reserved
from covey._files import write_atomically
from covey._importing import import_object

PolicyOption = Annotated[
    Path | None, Option("--policy", help="A folder of files that override the built-in ones.")
]
ParamOption = Annotated[
    list[str] | None, Option("--param", metavar="K=V", help="Set a knob. May be repeated.")
]
SeedOption = Annotated[int, Option(min=0, help="The same seed gives the same run.")]
OutOption = Annotated[Path | None, Option(help="Write the results to this JSON file.")]


def run_benchmark(
    coord_method: Annotated[str, Option(help="A method's name, or module:name for your own.")],
    task: Annotated[str, Option(help="What is measured.")] = "coord_scale",
    scale: Annotated[str, Option(help="The floor, fleet and load.")] = "small_smoke",
    episodes: Annotated[int, Option(min=1, help="Each has the next seed.")] = 1,
    seed: SeedOption = 0,
    out: OutOption = None,
    param: ParamOption = None,
    policy: PolicyOption = None,
    agent_policy: Annotated[
        str | None, Option(help="module:function by which each agent submits, above N_max.")
    ] = None,
    with_log: Annotated[
        bool, Option("--with-log", help="Include every step's actions, decision and hash.")
    ] = False,
    jobs: Annotated[int, Option(min=1, help="Processes to use.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Run a coordination method on the lab, and measure what it gets done."""
    from covey import lab

    with stdout_reserved(as_json):
        results = lab.run_benchmark(
            coord_method,
            task=task,
            scale=scale,
            episodes=episodes,
            seed=seed,
            params=read_params(param),
            policy=lab.load_policy(policy),
            agent_policy=import_object(agent_policy, Path.cwd()) if agent_policy else None,
            with_log=with_log,
            jobs=jobs,
        )
    if not as_json:
        columns = ("throughput", "arrivals", "p50_turnaround_s", "p95_turnaround_s", "on_time_rate")
        print_table(
            ("seed", *columns),
            (
                (episode["seed"], *(_figure(episode["metrics"][name]) for name in columns))
                for episode in results["episodes"]
            ),
        )
    _hand_over(results, out, as_json)


def route(
    map_file: Annotated[Path, typer.Argument(metavar="FILE.map", help="A MovingAI map.")],
    agents: Annotated[int, Option(min=1, help="How many agents.")] = 100,
    steps: Annotated[int, Option(min=1, help="How many steps.")] = 300,
    router: Annotated[str, Option(help="pibt, whca or trivial.")] = "pibt",
    seed: SeedOption = 0,
    out: OutOption = None,
    param: ParamOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge a router on a map: each agent that reaches its goal is given another."""
    from covey.lab._lifelong import route_lifelong

    results = route_lifelong(
        map_file, agents=agents, steps=steps, router=router, seed=seed, params=read_params(param)
    )
    if not as_json:
        reached = results["goals_reached"]
        say(f"{reached} goals reached in {steps} steps: {reached / steps:.2f} a step.")
    _hand_over(results, out, as_json)


def validate_policy(policy: PolicyOption = None) -> None:
    """Check the floors, scales, roles, process and registries."""
    from covey.lab import _benchmark, load_policy

    loaded = load_policy(policy)
    _benchmark.validate_policy(loaded)
    say("The policy is valid.")
    for kind in ("floors", "scales", "methods"):
        say(f"{kind}: {', '.join(getattr(loaded, kind))}")


def _hand_over(results: dict[str, Any], out: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(results)
    if out:
        write_atomically(out, msgspec.json.encode(results) + b"\n")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{round(value, 2):g}"


def register(app: typer.Typer) -> None:
    lab = typer.Typer(no_args_is_help=True, help="Compare coordination methods on a lab's fleet.")
    for command in (run_benchmark, route, validate_policy):
        lab.command()(command)
    app.add_typer(lab, name="lab")
