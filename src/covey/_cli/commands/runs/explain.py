"""`covey runs explain`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from covey._cli.locating import open_runs
from covey._cli.options import ConfigOption, RunArgument, StoreOption
from covey._cli.output import JsonFlag, print_json, print_table, say
from covey._errors import UsageError
from covey._patterns.role_ports.network import Explanation, Network, walk_of
from covey._threads import blocking


def explain(
    run_id: RunArgument,
    runs: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Estimate from this many of the group's latest runs."
        ),
    ] = 200,
    tables: Annotated[
        bool, typer.Option("--tables", help="Also print all estimated probabilities.")
    ] = False,
    config: ConfigOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which steps of a role-ports run were unusual.

    It estimates the probability of each step from the group's runs. For each state, it also gives
    the chance of finishing and the expected number of steps left.
    """
    opened = open_runs(config, store)
    stored = blocking(opened.get(run_id))
    record, result = stored.record, stored.result()
    if not (walk := walk_of(result)):
        raise UsageError(
            f'Run "{run_id}" took no step of the role_ports pattern. Try: covey runs show'
        )
    others = [
        r for r in blocking(opened.list_runs(group=record.group, limit=runs)) if r.id != run_id
    ]
    walks = (walk_of(blocking(opened.get(r.id)).result()) for r in others[: runs - 1])
    network = Network([walk, *walks])
    found = network.explain(result)
    fitted = {
        "roles": _rows(network.roles, "state", "role"),
        "actions": _rows(network.actions, "role", "observation", "action"),
        "transitions": _rows(network.transitions, "state", "action", "next_state"),
    }
    if as_json:
        print_json(
            {
                "run_id": run_id,
                "runs_fitted": network.runs,
                "log_likelihood": found.log_likelihood,
                "least_likely": found.least_likely,
                "steps": found.steps,
                "outlook": {state: each._asdict() for state, each in network.outlook().items()},
                "tables": fitted,
            }
        )
        return
    among = f"{network.runs} runs, this one among them" if network.runs > 1 else "this run alone"
    say(f"{record.group}, run {run_id}: tables fitted to {among}", "bold")
    _print_run(found)
    say()
    print_table(
        ["from state", "chance of finishing", "expected steps left"],
        ([state, f"{a:.3f}", f"{b:.1f}"] for state, (a, b) in network.outlook().items()),
    )
    for rows in filter(None, fitted.values() if tables else ()):
        say()
        print_table(list(rows[0]), ([*list(r.values())[:-1], f"{r['chance']:.3f}"] for r in rows))


def _print_run(found: Explanation) -> None:
    print_table(
        ["#", "state", "role", "action", "next state", "P(role)", "P(action)", "P(next)"],
        (
            [s.number, s.state, s.role, s.action, s.next_state]
            + [f"{p:.3f}" for p in (s.role_chance, s.action_chance, s.transition_chance)]
            for s in found.steps
        ),
    )
    say(f"\nLog-likelihood: {found.log_likelihood:.3f} over {len(found.steps)} steps")
    if (step := found.least_likely) and step.chance < 1:
        say(
            f"Least likely: step {step.number}, at {step.chance:.3f}. In {step.state}, "
            f"{step.role} took {step.action}, which led to {step.next_state}."
        )


def _rows(table: Mapping[Any, Mapping[str, float]], *columns: str) -> list[dict[str, Any]]:
    return [
        dict(zip(columns, (*((given,) if isinstance(given, str) else given), outcome), strict=True))
        | {"chance": chance}
        for given, chances in table.items()
        for outcome, chance in chances.items()
    ]
