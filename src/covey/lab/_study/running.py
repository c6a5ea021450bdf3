"""`run_study`: runs a study's episodes, and resumes one that was interrupted."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from covey._agents.model import as_model
from covey._errors import UsageError
from covey._files import require_writable, write_atomically
from covey._parallel import cores, spread
from covey._runtime import LanguageModel, locks_at
from covey.lab._attacks.scoring import security
from covey.lab._benchmark import ENVIRONMENT
from covey.lab._episode import Episode
from covey.lab._factory import make_coordination_method
from covey.lab._learning.extra import lacking_extra
from covey.lab._policy import Policy, load_policy
from covey.lab._study.figures import access_of, figures_of, model_of
from covey.lab._study.folder import JOURNAL, MANIFEST, NOMINAL, Manifest, Record, read_journal
from covey.lab._study.judging import Summary
from covey.lab._study.spec import SHIPPED, Cell, Spec, official_baseline, read_spec
from covey.lab._study.summary import claims_of, summarize_results

_SEEDS_A_TASK = 5
_OPTIONAL_SURFACES = ("bids", "text", "coordinator")
Task = tuple[Cell, dict[int, str]]


def run_study(
    spec: str | Path | None = None,
    *,
    out: str | Path,
    model: str | LanguageModel | None = None,
    policy: Policy | None = None,
    domain: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Run a study, and write its report. Episodes that are already in `out` are not run again.

    Args:
        spec: A YAML file; see docs/lab-studies.md. The default is the benchmark card.
        out: The study's folder. Pass the same one again to resume an interrupted study.
        model: The model for the LLM methods. The default is a scripted stand-in.
        policy: The lab's data files, from `load_policy`.
        domain: Replaces the spec's domain.
        jobs: How many processes to use. The default is one for each core.
        scheduler: The address of a Dask cluster to use instead.
        on_progress: Called with the number of episodes done, and the total.

    Returns:
        The study's summary, as `summarize_results` returns it.

    Raises:
        UsageError: The spec is wrong, or the folder cannot be written or is in use.
    """
    policy, folder = policy or load_policy(), Path(out)
    study, cells = read_spec(Path(spec or SHIPPED), policy, domain)
    skipped = {name: str(error) for name in study.methods if (error := lacking_extra(name, policy))}
    for name, reason in skipped.items():
        logging.getLogger("covey.lab").warning("%s is skipped. %s", name, reason)
    cells = _with_model([cell for cell in cells if cell.method_id not in skipped], model, policy)
    if not cells:
        raise UsageError("Every method of the study needs an extra that is not installed.")
    planned = _with_keys(cells, study, policy)
    manifest = _manifest(study, policy, planned, skipped)
    require_writable(folder / MANIFEST)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks_at(folder / ".lock")
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written: {error.strerror}.") from None
    if not lock.try_take("study"):
        raise UsageError(f"{folder}: another study is running there. Wait, or use another folder.")
    try:
        write_atomically(folder / MANIFEST, msgspec.json.encode(manifest))
        _play_missing(planned, folder, policy, jobs or cores(), scheduler, on_progress)
        return summarize_results(folder)
    finally:
        lock.release("study")


def _with_model(cells: list[Cell], model: Any, policy: Policy) -> list[Cell]:
    if model is None:
        return cells
    consults = [name for name in {c.method_id for c in cells} if _family(name, policy) == "llm"]
    if not consults:
        raise UsageError("No method of this study uses a model. Add one, or leave the model out.")
    given = {"model": as_model(model)}
    return [c._replace(knobs=c.knobs | given) if c.method_id in consults else c for c in cells]


def _family(method_id: str, policy: Policy) -> str | None:
    entry = policy.entry(method_id)
    return entry.coordination_class if entry else None


def _with_keys(cells: list[Cell], study: Spec, policy: Policy) -> list[Task]:
    """Give each episode a key that changes if, and only if, one of its inputs changes."""
    common = _digest([ENVIRONMENT, version("covey")])
    planned, described = [], dict[tuple[str, str], Any]()
    for cell in cells:
        if (place := (cell.method_id, cell.scale_id)) not in described:
            # Running one step exposes a bad parameter early, and loads any checkpoint's hash.
            method = make_coordination_method(cell.method_id, policy, **cell.knobs)
            episode = Episode(cell.scenario(policy).world(0), method)
            episode.step()
            learnt = episode.metrics()["coordination"].get("learning")
            it = episode.world.layout
            world = it.scale, it.floor, it.domain, it.process, it.staffing
            described[place] = policy.entry(cell.method_id), world, learnt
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
        baseline=study.baseline or official_baseline(policy, study.methods),
        budget_ms=study.budget_ms,
        risk_of={name: entry.risk_id for name, entry in policy.injections.items()},
        risks=study.risks,
        claims=claims_of(policy),
        skipped=skipped,
        keys=[key for _, keys in planned for key in keys.values()],
        conditions=_conditions(study, [cell for cell, _ in planned], policy),
        caveats=_mixed_routers([cell for cell, _ in planned], policy),
    )


def _conditions(study: Spec, cells: list[Cell], policy: Policy) -> list[str]:
    scales = [policy.scale(c.preset, c.settings) for c in {c.scale_id: c for c in cells}.values()]
    domains = dict.fromkeys(scale.domain_id for scale in scales)
    said = [f"The domain is {' and '.join(domains)}."]
    if study.router:
        said.append(f"Every method moves by the {study.router} router.")
    if any(scale.warmup_steps for scale in scales):
        spans = dict.fromkeys(f"{each.warmup_steps} of {each.horizon_steps}" for each in scales)
        said.append(f"The figures leave out a warm-up: the first {', or '.join(spans)} steps.")
    return [" ".join(said)]


def _mixed_routers(cells: list[Cell], policy: Policy) -> list[str]:
    routers = set()
    for cell in {cell.method_id: cell for cell in cells}.values():
        if (entry := policy.entry(cell.method_id)) and entry.coordination_class != "control":
            usual = entry.kernel.router if entry.kernel else "trivial"
            routers.add(str((entry.default_params | cell.knobs).get("router", usual)))
    if len(routers) < 2:
        return []
    return [
        f"The methods differ in their routers too ({', '.join(sorted(routers))}). "
        "To compare their coordination alone, give the spec a router."
    ]


def _has_no_effect(cell: Cell, policy: Policy, built_in: Policy) -> bool:
    """Whether the injection needs bids, text or a coordinator that the method lacks.

    Such an episode is identical to the one with no injection, so it is copied. This trusts
    `exposes` only for unchanged built-in entries, where a test checks it.
    """
    if not cell.injection or cell.knobs.keys() - {"router", "model"}:
        return False
    entry, name = policy.entry(cell.method_id), cell.injection.injection_id
    if not entry or entry != built_in.entry(cell.method_id):
        return False
    injection = built_in.injections.get(name)
    if not injection or injection != policy.injections[name]:
        return False
    return injection.needs in _OPTIONAL_SURFACES and injection.needs not in entry.exposes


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
    copies: list[Task] = []
    built_in = load_policy()
    for cell, keys in planned:
        missing = [(seed, key) for seed, key in keys.items() if key not in ends]
        for start in range(0, len(missing), _SEEDS_A_TASK):
            task = cell, dict(missing[start : start + _SEEDS_A_TASK])
            (copies if _has_no_effect(cell, policy, built_in) else tasks).append(task)
    total = sum(len(keys) for _, keys in planned)
    done = total - sum(len(keys) for _, keys in tasks + copies)
    report = on_progress or (lambda done, total: None)
    report(done, total)
    if done == total:
        return
    played = spread(lambda t: _play(*t, policy), tasks, jobs=jobs, scheduler=scheduler)
    with (folder / JOURNAL).open("ab") as journal:
        journal.truncate(max(ends.values(), default=0))
        for records in itertools.chain(played, _copied(copies, planned, folder)):
            journal.write(msgspec.json.Encoder().encode_lines(records))
            journal.flush()
            report(done := done + len(records), total)


def _copied(copies: list[Task], planned: list[Task], folder: Path) -> Iterator[list[Record]]:
    """Yield copies of the episodes with no injection, for injections that can have no effect."""
    played = {record.key: record for record, _ in read_journal(folder)} if copies else {}
    nominal = {(c.method_id, c.scale_id): keys for c, keys in planned if not c.injection}
    for cell, keys in copies:
        calm, (injection_id, intensity) = nominal[cell.method_id, cell.scale_id], _injected(cell)
        named = {"injection_id": injection_id, "intensity": intensity, "cpu_ms_per_step": None}
        yield [msgspec.structs.replace(played[calm[s]], key=k, **named) for s, k in keys.items()]


def _injected(cell: Cell) -> tuple[str, float]:
    attack = cell.injection
    return (attack.injection_id, attack.intensity) if attack else (NOMINAL, 0.0)


def _play(cell: Cell, keys: dict[int, str], policy: Policy) -> list[Record]:
    scenario, records = cell.scenario(policy), []
    method = make_coordination_method(cell.method_id, policy, **cell.knobs)
    for seed, key in keys.items():
        episode, started = Episode(scenario.world(seed), method), time.thread_time()
        world = episode.run()
        cost = round(1000 * (time.thread_time() - started) / world.now, 3)
        metrics = episode.metrics() | {"sec": security(world)}
        place = cell.method_id, cell.scale_id, *_injected(cell), seed
        records.append(
            Record(key, *place, figures_of(metrics), model_of(metrics), cost, access_of(metrics))
        )
    return records
