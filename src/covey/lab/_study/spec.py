"""A study's spec, and the cells that it spans."""

import datetime
import itertools
import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from covey._errors import UsageError
from covey._yaml import read_yaml
from covey.lab._benchmark import split_params
from covey.lab._factory import make_coordination_method
from covey.lab._policy import BUILT_IN, Policy, Scale, Strict, convert, require_known
from covey.lab._trial import Injection, Trial

SHIPPED = BUILT_IN.with_name("studies") / "benchmark_card.yaml"
BASELINE, BUDGET_MS = "kernel_scheduler_or", 5.0
_MAX_EPISODES = 1_000_000
_SMALL_FLEET = 16


class Dimension(Strict, frozen=True):
    name: str
    values: Annotated[list[Any], Meta(min_length=1)]


class Spec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    study_id: str
    methods: Annotated[list[str], Meta(min_length=1)]
    version: str = ""
    seed_base: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    episodes_per_cell: Annotated[int, Meta(ge=1)] = 5
    risks: list[str] = []
    injections: list[Injection] | None = None
    scales: list[Dimension] = []
    params: dict[str, dict[str, Any]] = {}
    defences: bool = True
    baseline: str | None = None
    budget_ms: Annotated[float, Meta(gt=0)] = BUDGET_MS

    @property
    def seeds(self) -> range:
        return range(self.seed_base, self.seed_base + self.episodes_per_cell)


class Cell(NamedTuple):
    method_id: str
    knobs: dict[str, Any]
    scale_id: str
    preset: str
    settings: dict[str, Any]
    defences: bool
    injection: Injection | None

    def trial(self, policy: Policy) -> Trial:
        return Trial(
            policy, self.preset, self.settings, defences=self.defences, injection=self.injection
        )


def read_spec(path: Path, policy: Policy) -> tuple[Spec, list[Cell]]:
    """Whatever is wrong with it is found now, before any episode is played."""
    data = _as_meant(read_yaml(path))
    for key, shape in (("injections", Injection), ("scales", Dimension)):
        for number, entry in enumerate(data[key] if isinstance(data.get(key), list) else (), 1):
            convert(entry, shape, f"{path}: {key}, entry {number}")
    spec = convert(data, Spec, str(path))
    try:
        _check_names(spec, policy)
        return spec, _cells(spec, policy)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _as_meant(data: dict[Any, Any]) -> dict[Any, Any]:
    """A key with no value is left out, a name may look like a number, and an id is an injection."""
    meant = {key: value for key, value in data.items() if value is not None}
    for key in ("study_id", "version"):
        if isinstance(meant.get(key), int | float | datetime.date):
            meant[key] = str(meant[key])
    if isinstance(listed := meant.get("injections"), list):
        meant["injections"] = [{"injection_id": i} if isinstance(i, str) else i for i in listed]
    return meant


def _check_names(spec: Spec, policy: Policy) -> None:
    injections = spec.injections or []
    require_known("risks", "risk", spec.risks, policy.risks)
    require_known(
        "injections", "injection", [i.injection_id for i in injections], policy.injections
    )
    require_known("params", "method of this study", spec.params, spec.methods)
    require_known("baseline", "method of this study", filter(None, [spec.baseline]), spec.methods)
    dimensions = [dimension.name for dimension in spec.scales]
    require_known("scales", "setting", dimensions, ["preset", *Scale.__struct_fields__])
    for place, names in (
        ("methods", spec.methods),
        ("injections", [f"{i.injection_id} at {i.intensity:g}" for i in injections]),
        ("scales", dimensions),
        *((f"scales: {each.name}", list(map(str, each.values))) for each in spec.scales),
    ):
        if twice := [name for index, name in enumerate(names) if name in names[:index]]:
            raise UsageError(f'{place}: "{twice[0]}" is given twice. Keep one.')


def _cells(spec: Spec, policy: Policy) -> list[Cell]:
    injections = spec.injections
    if injections is None:
        injections = [
            Injection(name)
            for name, entry in policy.injections.items()
            if not spec.risks or entry.risk_id in spec.risks
        ]
    sizes = [len(spec.methods), len(injections) + 1, *(len(each.values) for each in spec.scales)]
    if math.prod(sizes) * spec.episodes_per_cell > _MAX_EPISODES:
        raise UsageError(f"has over {_MAX_EPISODES:,} episodes. Split it.")
    cells = []
    for method_id in spec.methods:
        own, knobs = split_params(spec.params.get(method_id, {}))
        if own:
            raise UsageError(f"params: {next(iter(own))} is the same for all. Put it in scales.")
        make_coordination_method(method_id, policy, **knobs)
    for values in itertools.product(*(each.values for each in spec.scales)):
        given = dict(zip((each.name for each in spec.scales), values, strict=True))
        scale_id = " ".join(str(v) if k == "preset" else f"{k}={v}" for k, v in given.items())
        preset = str(given.pop("preset")) if "preset" in given else _preset_for(given, policy)
        scale = policy.scale(preset, given)
        Trial(policy, preset, msgspec.structs.asdict(scale) | {"horizon_steps": 1}).world(0)
        where = scale_id or preset, preset, given, spec.defences
        for method_id, injection in itertools.product(spec.methods, [None, *injections]):
            cells.append(Cell(method_id, spec.params.get(method_id, {}), *where, injection))
    return cells


def _preset_for(settings: dict[str, Any], policy: Policy) -> str:
    usual = "medium_stress_signed_bus"
    return "small_8" if policy.scale(usual, settings).num_agents <= _SMALL_FLEET else usual
