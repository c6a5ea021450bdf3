from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey._cli.locating import locate_group, make_deps, without_needing_keys
from covey._cli.options import (
    ConfigOption,
    DepsOption,
    FactOption,
    GroupArgument,
    SideEffectingOption,
    StoreOption,
    read_facts,
    read_message,
)
from covey._cli.output import (
    FOUND_SOMETHING,
    HtmlOption,
    JsonFlag,
    JunitOption,
    print_json,
    progress_bar,
    save_page,
    say,
    stdout_reserved,
)
from covey._config.project import DEFAULT_STORE
from covey._config.table import shown
from covey._errors import UsageError
from covey._files import require_writable
from covey._importing import import_object

if TYPE_CHECKING:
    from covey.sim import Report


def sim(
    group: GroupArgument,
    messages: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MESSAGE",
            help="The message, or - for standard input. Give several for several runs.",
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=0, help="How many runs to simulate. [default: 1000, or none with --exhaustive]"
        ),
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="Start the messages at once, and interleave them.")
    ] = False,
    exhaustive: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Try every set of up to N faults.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=1, help="The most sets that --exhaustive tries. [default: 100000]"),
    ] = None,
    min_completed: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Fail if fewer of the runs complete, such as 0.5."),
    ] = None,
    may_repeat: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A tool, state or memory block that a retry is allowed to use twice.",
        ),
    ] = None,
    side_effecting: SideEffectingOption = None,
    unprotected: Annotated[
        bool,
        typer.Option("--unprotected", help="Simulate without covey: a crash restarts the run."),
    ] = False,
    first_seed: Annotated[int, typer.Option(min=0, help="The seeds count up from this.")] = 0,
    fakes: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME", help="A dict that maps tools and agents to your fakes of them."
        ),
    ] = None,
    deps: DepsOption = None,
    from_run: Annotated[
        str | None,
        typer.Option(
            metavar="RUN_ID", help="Have tools and models answer as they did in this recorded run."
        ),
    ] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this fault, or kind of fault. Repeat for more."),
    ] = None,
    fact: FactOption = None,
    conversation: Annotated[
        list[str] | None,
        typer.Option(help="The runs' conversation. Repeat it to give each message its own."),
    ] = None,
    answer: Annotated[
        str, typer.Option(help="What the simulated person answers to questions.")
    ] = "yes",
    replay: Annotated[
        Path | None, typer.Option(help="Run the failure that this replay file holds.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FOLDER",
            help="The folder for replay files. [default: .covey/sim]",
        ),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many processes to use.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(help="Spread the work over the Dask cluster at this address.")
    ] = None,
    junit: JunitOption = None,
    html: HtmlOption = None,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find bugs by running a group under simulated faults."""
    from covey import sim as simulator
    from covey.sim._simulate import DEFAULT_BUDGET, DEFAULT_SEEDS

    of_a_search = (messages, from_run, fault, fact, conversation, scheduler, out, first_seed)
    is_tuned = any(
        [together, exhaustive, budget, may_repeat, unprotected, min_completed is not None]
    )
    has_seeds = seeds not in (None, DEFAULT_SEEDS)
    if replay and (any(of_a_search) or is_tuned or has_seeds or (answer, jobs) != ("yes", 1)):
        raise UsageError(
            "A replay is one run, and its file holds its own message, facts and faults. Of the "
            "options, it takes only --fakes, --deps, --side-effecting, --config, --store, --junit, "
            "--html and --json."
        )
    if out:
        require_writable(out / "replay.json")
    with stdout_reserved(as_json), without_needing_keys():
        found = locate_group(group, config, store, side_effecting=side_effecting or ())
        given = import_object(fakes, found.folder) if fakes else None
        live = make_deps(deps, found.folder)
        if replay:
            report = simulator.replay(found.group, replay, fakes=given, deps=live)
        else:
            sets = budget or DEFAULT_BUDGET if exhaustive else 0
            total = (seeds or 0) + sets or DEFAULT_SEEDS
            with progress_bar("Runs" if exhaustive else "Seeds", total) as progress:
                report = simulator.simulate(
                    found.group,
                    messages and [message and read_message(message) for message in messages],
                    seeds=seeds,
                    first_seed=first_seed,
                    together=together,
                    exhaustive=exhaustive,
                    budget=budget,
                    min_completed=min_completed,
                    may_repeat=may_repeat or (),
                    unprotected=unprotected,
                    fakes=given,
                    deps=live,
                    from_run=from_run,
                    faults=fault or None,
                    facts=read_facts(fact),
                    conversation=conversation[0]
                    if conversation and len(conversation) == 1
                    else conversation or None,
                    answer=answer,
                    jobs=jobs,
                    scheduler=scheduler,
                    progress=progress,
                )
    store_file = found.group.store if isinstance(found.group.store, Path) else DEFAULT_STORE
    folder = out or store_file.parent / "sim"
    files = [] if replay else [shown(file) for file in report.save_failures(folder.absolute())]
    flags = {"--fakes": fakes, "--deps": deps, "--config": config, "--store": store}
    same = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    same += [word for tool in side_effecting or () for word in ("--side-effecting", tool)]
    commands = [shlex.join(["covey", "sim", group, "--replay", file, *same]) for file in files]
    if as_json:
        data = report.to_dict()
        for failure, file, command in zip(data["failures"], files, commands, strict=False):
            failure.update(replay_file=file, replay_command=command)
        print_json(data)
    else:
        print_report(report, commands)
    if junit:
        report.write_junit(junit)
    if html:
        from covey._report.sim import sim_page

        save_page(html, sim_page(report, commands))
    raise typer.Exit(0 if report.passed else FOUND_SOMETHING)


def print_report(report: Report, commands: list[str]) -> None:
    for number, failure in enumerate(report.failures):
        title, _, story = str(failure).partition("\n")
        say(title, "bold red")
        say(story)
        if commands:
            say(f"  again: {commands[number]}")
        say()
    about, _, verdict = report.summary().rpartition("\n")
    say(about)
    say(verdict, "bold green" if report.passed else "bold red")


def register(app: typer.Typer) -> None:
    app.command()(sim)
