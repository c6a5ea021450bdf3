"""Playing a study's cells, and carrying on where a killed run left off."""

import logging
import time
from collections.abc import Callable
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from covey._agents.model import as_model
from covey._errors import UsageError
from covey._files import require_writable, write_atomically
from covey._parallel import cores, spread
from covey._runtime.locks import locks_at
from covey._runtime.messages import LanguageModel
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._episode import Episode
from covey.lab._factory import make_coordination_method
from covey.lab._learning.extra import lacking_extra
from covey.lab._metrics import measure
from covey.lab._policy import Policy, load_policy
from covey.lab._study.figures import figures_of, model_of
from covey.lab._study.folder import JOURNAL, MANIFEST, NOMINAL, Manifest, Record, read_journal
from covey.lab._study.judging import Summary
from covey.lab._study.spec import SHIPPED, Cell, Spec, read_spec
from covey.lab._study.summary import claims_of, summarize_results
from covey.lab._trial import measure_under_risk

_SEEDS_A_TASK = 5
Task = tuple[Cell, dict[int, str]]


def run_study(
    spec: str | Path | None = None,
    *,
    out: str | Path,
    model: str | LanguageModel | None = None,
    policy: Policy | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Play what `out` still lacks of the spec, or of the shipped one, and summarize it there.

    `jobs` defaults to every core, and `scheduler` is the address of a Dask cluster.
    `on_progress` is given the episodes done and their total.
    """
    policy, folder = policy or load_policy(), Path(out)
    study, cells = read_spec(Path(spec or SHIPPED), policy)
    skipped = {name: str(error) for name in study.methods if (error := lacking_extra(name, policy))}
    for name, reason in skipped.items():
        logging.getLogger("covey.lab").warning("%s is skipped. %s", name, reason)
    cells = _with_model([cell for cell in cells if cell.method_id not in skipped], model, policy)
    if not cells:
        raise UsageError("None of the study's methods can run here.")
    planned = _keyed(cells, study, policy)
    manifest = _manifest(study, policy, planned, skipped)
    require_writable(folder / MANIFEST)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks_at(folder / ".lock")
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written: {error.strerror}.") from None
    if not lock.try_take("study"):
        raise UsageError(f"{folder}: another study is running there. Wait, or choose another.")
    try:
        write_atomically(folder / MANIFEST, msgspec.json.encode(manifest))
        _play_missing(planned, folder, policy, jobs or cores(), scheduler, on_progress)
        return summarize_results(folder)
    finally:
        lock.release("study")


def _with_model(cells: list[Cell], model: Any, policy: Policy) -> list[Cell]:
    if model is None:
        return cells
    consults = [name for name, entry in policy.methods.items() if entry.coordination_class == "llm"]
    if not any(cell.method_id in consults for cell in cells):
        raise UsageError("No method of this study uses a model. Add one, or leave the model out.")
    given = {"model": as_model(model)}
    return [c._replace(knobs=c.knobs | given) if c.method_id in consults else c for c in cells]


def _keyed(cells: list[Cell], study: Spec, policy: Policy) -> list[Task]:
    """An episode is played again if anything that shaped it has changed, and only then."""
    common = _digest([ENVIRONMENT, version("covey"), policy.floors, policy.process, policy.roles])
    planned, described = [], dict[tuple[str, str], Any]()
    for cell in cells:
        if (place := (cell.method_id, cell.scale_id)) not in described:
            # One step finds a knob that cannot work, and gives the hash of any checkpoint.
            method = make_coordination_method(cell.method_id, policy, **cell.knobs)
            episode = Episode(cell.trial(policy).world(0), method)
            episode.step()
            learnt = measure(episode.world)["coordination"].get("learning")
            described[place] = policy.methods.get(cell.method_id), episode.world.scale, learnt
        attack = cell.injection and policy.injections[cell.injection.injection_id].attack
        digest = _digest([common, cell, described[place], attack])
        planned.append((cell, {seed: f"{digest}-{seed}" for seed in study.seeds}))
    return planned


def _digest(value: Any) -> str:
    data = msgspec.json.encode(value, order="deterministic", enc_hook=lambda model: model.name)
    return sha256(data).hexdigest()[:20]


def _manifest(
    study: Spec, policy: Policy, planned: list[Task], skipped: dict[str, str]
) -> Manifest:
    return Manifest(
        study_id=study.study_id,
        version=study.version,
        defences=study.defences,
        baseline=study.baseline,
        budget_ms=study.budget_ms,
        risk_of={name: entry.risk_id for name, entry in policy.injections.items()},
        risks=study.risks,
        claims=claims_of(policy),
        skipped=skipped,
        keys=[key for _, keys in planned for key in keys.values()],
    )


def _play_missing(
    planned: list[Task],
    folder: Path,
    policy: Policy,
    jobs: int,
    scheduler: str | None,
    on_progress: Callable[[int, int], None] | None,
) -> None:
    ends = {record.key: end for record, end in read_journal(folder)}
    tasks: list[Task] = []
    for cell, keys in planned:
        missing = [(seed, key) for seed, key in keys.items() if key not in ends]
        for start in range(0, len(missing), _SEEDS_A_TASK):
            tasks.append((cell, dict(missing[start : start + _SEEDS_A_TASK])))
    total = sum(len(keys) for _, keys in planned)
    done = total - sum(len(keys) for _, keys in tasks)
    report = on_progress or (lambda done, total: None)
    report(done, total)
    if not tasks:
        return
    with (folder / JOURNAL).open("ab") as journal:
        journal.truncate(max(ends.values(), default=0))
        for records in spread(lambda t: _play(*t, policy), tasks, jobs=jobs, scheduler=scheduler):
            journal.write(msgspec.json.Encoder().encode_lines(records))
            journal.flush()
            report(done := done + len(records), total)


def _play(cell: Cell, keys: dict[int, str], policy: Policy) -> list[Record]:
    trial, records = cell.trial(policy), []
    method = make_coordination_method(cell.method_id, policy, **cell.knobs)
    attack = cell.injection
    injected = (attack.injection_id, attack.intensity) if attack else (NOMINAL, 0.0)
    for seed, key in keys.items():
        episode, started = Episode(trial.world(seed), method), time.thread_time()
        world = episode.run()
        cost = round(1000 * (time.thread_time() - started) / world.now, 3)
        metrics = measure_under_risk(world)
        place = cell.method_id, cell.scale_id, *injected, seed
        records.append(Record(key, *place, figures_of(metrics), model_of(metrics), cost))
    return records
