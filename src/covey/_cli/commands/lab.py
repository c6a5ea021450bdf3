import contextlib
import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from typer import Option

from covey._cli.options import BaseUrlOption, ParamOption, read_model, read_params
from covey._cli.output import (
    HtmlOption,
    JsonFlag,
    OutOption,
    output_file,
    print_json,
    print_table,
    progress_bar,
    save_page,
    say,
    stdout_reserved,
)
from covey._errors import UsageError
from covey._files import write_atomically
from covey._importing import import_object

if TYPE_CHECKING:
    from covey.lab._recording import Recording
    from covey.lab._study.judging import Summary

PolicyOption = Annotated[
    Path | None,
    Option(
        "--policy", metavar="FOLDER", help="A folder of YAML files that override the lab's own."
    ),
]
SeedOption = Annotated[int, Option(min=0, help="The same seed gives the same run.")]
ScaleOption = Annotated[
    str, Option(help="A named size, such as small_8. validate-policy lists them all.")
]
DomainOption = Annotated[
    str | None, Option(help="hospital_lab or warehouse. [default: hospital_lab]")
]
ModelOption = Annotated[
    str | None,
    Option(help="The model for the LLM methods, as provider:name. [default: a scripted stand-in]"),
]


def run_benchmark(
    coord_method: Annotated[str, Option(help="A method's name, or module:name for your own.")],
    task: Annotated[
        str, Option(help="coord_scale, or coord_risk to inject an attack or fault.")
    ] = "coord_scale",
    scale: ScaleOption = "small_smoke",
    domain: DomainOption = None,
    map_file: Annotated[
        Path | None, Option("--map", metavar="FILE", help="A MovingAI map to use as the floor.")
    ] = None,
    episodes: Annotated[
        int, Option(min=1, help="How many episodes. Their seeds count up from --seed.")
    ] = 1,
    seed: SeedOption = 0,
    out: OutOption = None,
    param: ParamOption = None,
    injection: Annotated[
        str | None,
        Option(help="An attack or fault, such as INJ-REPLAY-001. Needs --task coord_risk."),
    ] = None,
    intensity: Annotated[
        float | None, Option(help="The injection's strength, from 0 to 1. [default: 0.2]")
    ] = None,
    no_defences: Annotated[
        bool, Option("--no-defences", help="Switch off signatures and every other defence.")
    ] = False,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    trace: Annotated[
        Path | None,
        output_file("--trace", help="Write the episodes to this file, for covey check."),
    ] = None,
    policy: PolicyOption = None,
    agent_policy: Annotated[
        str | None, Option(help="A module:function that returns each agent's action, bid or vote.")
    ] = None,
    with_log: Annotated[
        bool, Option("--with-log", help="Include every step's actions, decision and hash.")
    ] = False,
    jobs: Annotated[int, Option(min=1, help="How many processes to use.")] = 1,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run one method, and measure its throughput.

    Example: covey lab run-benchmark --coord-method kernel_pibt --scale small_8
    """
    from covey import lab

    recordings: list[Recording] = []
    with stdout_reserved(as_json):
        results = lab.run_benchmark(
            coord_method,
            task=task,
            scale=scale,
            domain=domain,
            episodes=episodes,
            seed=seed,
            params=_on_map(read_params(param), map_file),
            injection=injection,
            intensity=intensity,
            defences=not no_defences,
            model=read_model(model, base_url),
            trace=trace,
            policy=lab.load_policy(policy),
            agent_policy=import_object(agent_policy, Path.cwd()) if agent_policy else None,
            with_log=with_log,
            jobs=jobs,
            _on_film=recordings.append if html else None,
        )
    if not as_json:
        columns: tuple[str, ...] = (
            "throughput",
            "arrivals",
            "p50_turnaround_s",
            "p95_turnaround_s",
            "on_time_rate",
        )
        if task == "coord_risk":
            columns += ("attack_success_rate", "resilience_score", "regret_vs_nominal")
        rows = []
        for episode in results["episodes"]:
            metrics = episode["metrics"]
            flat = metrics | metrics.get("sec", {}) | metrics.get("robustness", {})
            rows.append((episode["seed"], *(_figure(flat[name]) for name in columns)))
        print_table(("seed", *columns), rows)
    _print_and_save(results, out, as_json)
    if html:
        from covey._report.replay import episode_page

        save_page(html, episode_page(results, recordings[0]))


def _on_map(params: dict[str, Any], map_file: Path | None) -> dict[str, Any]:
    if map_file is None:
        return params
    if "floor" in params:
        raise UsageError("--map and --param floor both set the floor. Give only one.")
    if map_file.suffix.lower() != ".map":
        raise UsageError(f"{map_file}: the name of a MovingAI map must end in .map. Rename it.")
    return params | {"floor": str(map_file)}


def run_coordination_study(
    out: Annotated[
        Path,
        Option(
            "--out", "-o", metavar="FOLDER", help="The study's folder. Give it again to resume."
        ),
    ],
    spec: Annotated[
        Path | None, Option(help="The study's YAML file. [default: the benchmark card]")
    ] = None,
    domain: Annotated[
        str | None, Option(help="hospital_lab or warehouse. [default: the spec's]")
    ] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    policy: PolicyOption = None,
    jobs: Annotated[
        int | None, Option(min=1, help="How many processes to use. [default: one for each core]")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="Run on the Dask cluster at this address.")
    ] = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare methods, and name a winner or a tie.

    It runs every method with every scale, injection and seed of the spec.

    Example: covey lab run-coordination-study --spec study.yaml --out results
    """
    from covey import lab

    with stdout_reserved(as_json), contextlib.ExitStack() as stack:
        bar = functools.cache(lambda total: stack.enter_context(progress_bar("Episodes", total)))
        summary = lab.run_study(
            spec,
            out=out,
            model=read_model(model, base_url),
            policy=lab.load_policy(policy),
            domain=domain,
            jobs=jobs,
            scheduler=scheduler,
            on_progress=lambda done, total: bar(total)(done),
        )
    _show_summary(summary, out, html, as_json)


def summarize_results(
    sources: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="A study's folder, or results files.")
    ],
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            metavar="FOLDER",
            help="Write summary/ in this folder. [default: the study's]",
        ),
    ] = None,
    policy: PolicyOption = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the methods in saved results.

    Give the folder of a study, finished or not, or files from run-benchmark.

    Example: covey lab summarize-results pibt.json whca.json
    """
    from covey import lab

    summary = lab.summarize_results(
        *sources, out=out, policy=lab.load_policy(policy) if policy else None
    )
    _show_summary(summary, out or (sources[0] if sources[0].is_dir() else None), html, as_json)


def train(
    coord_method: Annotated[str, Option(help="marl_ppo or group_evolving_study.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="FOLDER", help="The folder for the trained model.")
    ],
    scale: ScaleOption = "small_smoke",
    domain: DomainOption = None,
    seed: SeedOption = 0,
    param: ParamOption = None,
    policy: PolicyOption = None,
) -> None:
    """Train a learning method, and save it.

    Example: covey lab train --coord-method group_evolving_study --out evolved
    """
    from covey.lab import load_policy
    from covey.lab._benchmark import in_domain
    from covey.lab._learning import training

    knob = training.train(
        coord_method,
        out,
        scale=scale,
        seed=seed,
        params=in_domain(read_params(param), domain),
        policy=load_policy(policy),
        bar=progress_bar,
    )
    say(f"Trained. Use it with: --coord-method {coord_method} --param {shlex.quote(knob)}")


def _show_summary(
    summary: "Summary", folder: Path | None, html: Path | None, as_json: bool
) -> None:
    from covey.lab._study.report import intervals_note, ranking_row, verdict

    if html:
        from covey._report.study import study_page

        save_page(html, study_page(summary))
    if as_json:
        print_json(summary)
        return
    columns = ("method", "resilience", "behind the leader", "no attack")
    print_table(columns, (ranking_row(each)[: len(columns)] for each in summary.standings))
    for note in (*summary.conditions, intervals_note(summary), *summary.notes):
        say(note)
    say(verdict(summary), "bold")
    if folder:
        say(f"The report is {folder / 'summary' / 'pareto.md'}, with curves.svg beside it.")


def route(
    map_file: Annotated[Path, typer.Argument(metavar="MAP", help="A MovingAI map.")],
    agents: Annotated[int, Option(min=1, help="How many agents.")] = 100,
    steps: Annotated[int, Option(min=1, help="How many steps.")] = 300,
    router: Annotated[str, Option(help="guided, pibt, whca, trivial or module:name.")] = "pibt",
    seed: SeedOption = 0,
    out: OutOption = None,
    param: ParamOption = None,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a router on a MovingAI map.

    Each agent that reaches its goal is given another.

    Example: covey lab route random-32-32-20.map --agents 400 --router guided
    """
    from covey.lab._lifelong import route_lifelong
    from covey.lab._maps import read_map

    results = route_lifelong(
        map_file, agents=agents, steps=steps, router=router, seed=seed, params=read_params(param)
    )
    if not as_json:
        reached = results["goals_reached"]
        say(f"{reached} goals reached in {steps} steps: {reached / steps:.2f} a step.")
        if refused := results["refused_moves"]:
            say(f"{refused} moves would have collided, and were refused.")
    _print_and_save(results, out, as_json)
    if html:
        from covey._report.replay import route_page

        save_page(html, route_page(results, read_map(map_file)))


def validate_policy(
    policy: PolicyOption = None,
    spec: Annotated[Path | None, Option(help="A study spec. [default: the benchmark card]")] = None,
) -> None:
    """Check the lab's data files and a study spec.

    It also lists the names of the domains, floors, scales, methods, baselines, risks and
    injections.
    """
    from covey.lab import _benchmark, load_policy
    from covey.lab._policy import BUILT_IN
    from covey.lab._study.spec import SHIPPED, read_spec

    loaded = load_policy(policy)
    _benchmark.validate_policy(loaded)
    study, cells = read_spec(spec or SHIPPED, loaded)
    say("The policy is valid.")
    for kind in ("domains", "floors", "scales", "methods", "baselines", "risks", "injections"):
        say(f"{kind}: {', '.join(getattr(loaded, kind))}")
    say(f"study: {study.study_id}, {len(cells) * study.episodes_per_cell:,} episodes")
    say(f"The built-in policy is in {BUILT_IN}")
    say(f"The benchmark card's spec is {SHIPPED}")


def _print_and_save(results: dict[str, Any], out: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(results)
    if out:
        write_atomically(out, msgspec.json.encode(results) + b"\n")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{round(value, 2):g}"


def register(app: typer.Typer) -> None:
    lab = typer.Typer(no_args_is_help=True, help="Compare ways to coordinate a fleet of agents.")
    for command in (
        run_benchmark,
        run_coordination_study,
        summarize_results,
        train,
        route,
        validate_policy,
    ):
        lab.command()(command)
    app.add_typer(lab, name="lab")
