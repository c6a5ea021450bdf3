"""One audit, from a suite to a report."""

import datetime
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from covey._errors import UsageError, require_number
from covey.audit import _gate, _scoring
from covey.audit._advice import advice_for
from covey.audit._baseline import Baseline, Waivers
from covey.audit._command import Command, CommandJudge
from covey.audit._declarations import agent_declarations, calls_in, digest_of, tool_declarations
from covey.audit._deepeval import DeepEval
from covey.audit._edits import Edit
from covey.audit._judges import BuiltIn, Function, Judge
from covey.audit._operators.table import OPERATORS
from covey.audit._plan import Trial, harmless_variants, operators_of, plant, sample_of
from covey.audit._report import Coverage, FailingOriginal, Gate, Report, Scope
from covey.audit._suite import Policy, Suite, as_record, unchecked_in
from covey.audit._verdicts import collect, vote

_Path = str | os.PathLike[str]

# For each CI system: the variable that shows it, and those with the commit, the ref and the run.
_CI = {
    "github-actions": ("GITHUB_ACTIONS", "GITHUB_SHA", "GITHUB_REF", "GITHUB_RUN_ID"),
    "gitlab-ci": ("GITLAB_CI", "CI_COMMIT_SHA", "CI_COMMIT_REF_NAME", "CI_PIPELINE_ID"),
}


def audit(
    suite: Suite,
    evaluator: Command | Callable[..., Any] | None = None,
    *,
    profile: str = "current",
    policy: Policy | None = None,
    baseline: _Path | None = None,
    write_baseline: bool = False,
    changed_tools_only: bool = False,
    waivers: Mapping[str, str] | None = None,
    maximum_mutants: int | None = None,
    maximum_errors: int = 0,
    maximum_false_alarm_rate: float = 1.0,
    repeats: int = 1,
    sample: int | None = None,
    seed: int = 0,
    skip: Collection[str] = (),
    jobs: int = 1,
    cache: _Path | None = None,
    provenance: Mapping[str, str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Plant faults in the suite's cases, and see which the evaluator notices.

    Args:
        suite: Runs that are known to be good.
        evaluator: A `Command`, or a function that takes an `AgentCase` and returns whether it
            passes, as a bool or a dict of bools by metric. It may be async. The default is the
            suite's evaluator, or else the built-in checks.
        profile: Which built-in operators to use: "current" (all), "outcome-first", "agent-eval-v1"
            or "multi-agent-v1".
        policy: What fails the audit. The default is the suite's policy.
        baseline: A file with an earlier result, to find regressions against.
        write_baseline: Save this result to that file, if the audit passes.
        changed_tools_only: Mutate only cases with a tool that changed since the baseline.
        waivers: Survivors to accept, as reasons by mutant id. `*` in an id matches any text.
        maximum_mutants: Refuse to start if there are more mutants than this.
        maximum_errors: How many mutants may end in an evaluator error.
        maximum_false_alarm_rate: The share of harmless variants that may be rejected.
        repeats: Judge each case this many times, and take the majority. It must be odd.
        sample: Try a random sample of this many mutants.
        seed: The seed for the sample.
        skip: Built-in checks to leave out.
        jobs: How many processes run the built-in checks.
        cache: A folder to save verdicts in, so that an interrupted audit can carry on.
        provenance: Notes to put in the report, such as the commit.
        progress: Called with the number of cases judged so far, and the total.

    Returns:
        The report. `report.passed` says whether the audit passed.

    Raises:
        UsageError: Options contradict each other, or the evaluator or the baseline is broken.
    """
    _check_options(repeats, sample, maximum_errors, maximum_false_alarm_rate)
    if seed and sample is None:
        raise UsageError("--seed chooses a sample, so it needs --sample.")
    if write_baseline and (changed_tools_only or sample is not None):
        part = "--changed-tools-only" if changed_tools_only else "--sample"
        raise UsageError(
            f"--write-baseline cannot go with {part}: it would accept mutants and tools that "
            "were not tried. Write the baseline from a full audit."
        )
    if write_baseline and baseline is None:
        raise UsageError("write_baseline needs a file to write. Pass its path as baseline.")
    judge = _judge_for(suite.evaluator if evaluator is None else evaluator, skip, jobs)
    policy = as_record(policy or suite.policy, Policy, "policy")
    accepted, waived = Baseline.read(Path(baseline) if baseline else None), Waivers(waivers or {})
    tools = tool_declarations(suite, accepted.tools)
    agents = agent_declarations(suite, accepted.agents)

    faults = operators_of(suite, profile)
    planted = everything = plant(suite, faults)
    left_out = [f":{fault.name}:" for fault in OPERATORS if fault not in faults]
    accepted = accepted.rekeyed({m.name: m.stable_id for m in everything if m.stable_id})
    unknown = accepted.mutations.keys() - (mutant.key for mutant in everything)
    gone = [name for name in unknown if not any(operator in name for operator in left_out)]
    if write_baseline and gone and len(gone) == len(accepted.mutations):
        raise UsageError(
            f"{baseline} has none of this suite's mutants, so writing it would wipe another "
            "suite's baseline. Name another file with --baseline, or delete this one."
        )
    in_baseline = len(accepted.mutations) - len(unknown)
    cases, unseen = list(suite.cases), 0
    if changed_tools_only:
        changed = {*tools.added_since_baseline, *tools.changed_since_baseline}
        changed.update(tools.removed_since_baseline)
        cases = [case for case in cases if any(call.name in changed for call in calls_in(case))]
        chosen = {case.case_id for case in cases}
        planted = [mutant for mutant in planted if mutant.original.case_id in chosen]
        unseen = sum(
            mutant.key not in accepted.mutations and mutant.original.case_id not in chosen
            for mutant in everything
        )
    nothing_changed = bool(in_baseline and not cases)
    population = len(planted)
    if sample is not None:
        planted = sample_of(planted, sample, seed)
    if maximum_mutants is not None and len(planted) > maximum_mutants:
        raise UsageError(
            f"There are {len(planted):,} mutants, and --maximum-mutants is {maximum_mutants:,}. "
            "Raise it, or use --sample."
        )

    originals = [Trial(case.case_id, case, Edit()) for case in suite.cases]
    tried = {mutant.original.case_id for mutant in planted}
    variants = list(harmless_variants(case for case in cases if case.case_id in tried))
    trials = [*originals, *planted, *variants]
    rounds = collect(judge, trials, suite, repeats, Path(cache) if cache else None, progress)
    verdicts, split = vote(rounds)
    first, last = len(originals), len(originals) + len(planted)
    on_originals = {trial.name: v for trial, v in zip(originals, verdicts, strict=False)}
    mutations = _scoring.mutations_of(
        planted, verdicts[first:last], on_originals, waived if waivers else None
    )
    alarms = _scoring.false_alarms_of(variants, verdicts[last:], on_originals)

    tallies, sampled = _scoring.Tallies(mutations), len(planted) < population
    tools.mutation_coverage |= tallies.by("tool")
    if agents:
        agents.mutation_coverage |= tallies.by("agent")
    report = Report(
        schema_version="1.0",
        generated_at=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        provenance=_provenance(judge, policy, provenance or {}),
        policy=policy,
        scope=Scope(
            "changed-tools" if changed_tools_only else "full",
            [case.case_id for case in cases],
            *(profile, population, seed if sampled else None, repeats),
        ),
        summary=_scoring.summary_of(tallies, mutations, first, alarms, sampled=sampled),
        gate=Gate(False, []),
        warnings=[],
        baseline_issues=[
            FailingOriginal(case_id, verdict.failed, verdict.errors)
            for case_id, verdict in on_originals.items()
            if verdict.failed or verdict.errors
        ],
        false_alarms=alarms,
        disagreements=[
            trials[n].name if n < last else f"{trials[n].original.case_id}:{trials[n].name}"
            for n in split
        ],
        regressions=accepted.compared(mutations, gone),
        tools=tools,
        agents=agents,
        coverage=Coverage(tallies.by("operator"), tallies.by("category"), tallies.by("layer")),
        advice=advice_for(suite, planted, mutations),
        business_assurance=_scoring.business_assurance(suite.cases, mutations),
        mutations=mutations,
    )
    failures = _gate.failures(report, nothing_changed, maximum_errors, maximum_false_alarm_rate)
    report.gate = Gate(not (reasons := list(failures)), reasons)
    stale = list(waived.unused) if len(planted) == len(everything) else []
    report.warnings = list(_gate.warnings(report, cases, stale, nothing_changed, unseen))
    if isinstance(judge, BuiltIn):
        report.warnings += unchecked_in(suite, skip)
    if write_baseline and baseline and report.passed:
        accepted.replace_with(report, Path(baseline))
    return report


def _check_options(repeats: int, sample: int | None, errors: int, false_alarms: float) -> None:
    require_number("repeats", repeats, least=1, whole=True)
    if repeats % 2 == 0:
        raise UsageError(f"repeats must be odd, so that a vote cannot tie. Try {repeats + 1}.")
    if sample is not None:
        require_number("sample", sample, least=1, whole=True)
    require_number("maximum_errors", errors, whole=True)
    require_number("maximum_false_alarm_rate", false_alarms)


def _judge_for(evaluator: Any, skip: Collection[str], jobs: int) -> Judge:
    if evaluator is None:
        return BuiltIn(skip, jobs)
    if skip or jobs != 1:
        raise UsageError("--skip and --jobs are for the built-in checks, not for an evaluator.")
    if isinstance(evaluator, Command):
        return CommandJudge(evaluator)
    if isinstance(evaluator, DeepEval):
        return Function(evaluator, "deepeval", defined_by=evaluator.metrics)
    if not callable(evaluator):
        raise UsageError(f"An evaluator is a function or a Command(...), not {evaluator!r:.80}.")
    return Function(evaluator, "python", defined_by=evaluator)


def _provenance(judge: Judge, policy: Policy, given: Mapping[str, str]) -> dict[str, str]:
    from importlib.metadata import version

    found = {
        # The baseline format requires this key, and names the program that wrote it there.
        "mendmark_version": f"covey {version('covey')}",
        "adapter": judge.adapter,
        "policy_digest": digest_of(policy),
    }
    for provider, (flag, *variables) in _CI.items():
        if os.environ.get(flag):
            found["ci_provider"] = provider
            values = zip(("source_commit", "source_ref", "ci_run_id"), variables, strict=True)
            found |= {key: os.environ[name] for key, name in values if os.environ.get(name)}
    return found | dict(given)
