"""Reads a study's spec, and expands it into cells."""

import datetime
import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from covey._errors import UsageError
from covey._yaml import read_yaml
from covey.lab._benchmark import in_domain, split_params
from covey.lab._factory import make_coordination_method
from covey.lab._policy import BUILT_IN, Policy, Scale, Share, Strict, convert, require_known
from covey.lab._scenario import Injection, Scenario

SHIPPED = BUILT_IN.with_name("studies") / "benchmark_card.yaml"
BUDGET_MS = 5.0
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
    intensities: Annotated[list[Share], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: [0.2]
    )
    router: str | None = None
    domain: str | None = None

    @property
    def seeds(self) -> range:
        """The seeds that every cell runs."""
        return range(self.seed_base, self.seed_base + self.episodes_per_cell)


class Cell(NamedTuple):
    """One combination of method, scale and injection. It is run once for each seed."""

    method_id: str
    knobs: dict[str, Any]
    scale_id: str
    preset: str
    settings: dict[str, Any]
    defences: bool
    injection: Injection | None

    def scenario(self, policy: Policy) -> Scenario:
        """The conditions of this cell's episodes."""
        return Scenario(
            policy, self.preset, self.settings, defences=self.defences, injection=self.injection
        )


def official_baseline(policy: Policy, methods: Collection[str]) -> str | None:
    """Return the official baseline's name, or its method's, if it is among `methods`."""
    official = [(name, each) for name, each in policy.baselines.items() if each.official]
    names = [name for name, _ in official] + [
        each.method for _, each in official if not each.params
    ]
    return next((name for name in names if name in methods), None)


def read_spec(path: Path, policy: Policy, domain: str | None = None) -> tuple[Spec, list[Cell]]:
    """Read and check a spec, so that any error is found before an episode runs.

    Args:
        path: The YAML file.
        policy: The lab's data files.
        domain: Replaces the spec's own domain.

    Raises:
        UsageError: The spec is not valid.
    """
    data = _normalized(read_yaml(path)) | ({} if domain is None else {"domain": domain})
    for key, shape in (("injections", Injection), ("scales", Dimension)):
        for number, entry in enumerate(data[key] if isinstance(data.get(key), list) else (), 1):
            convert(entry, shape, f"{path}: {key}, entry {number}")
    spec = convert(data, Spec, str(path))
    spec = msgspec.structs.replace(spec, injections=_at_each_intensity(spec, data, policy))
    try:
        _check_names(spec, policy)
        return spec, _cells(spec, policy)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _normalized(data: dict[Any, Any]) -> dict[Any, Any]:
    """Accept loose YAML: empty keys, names that look like numbers, and bare injection ids."""
    meant = {key: value for key, value in data.items() if value is not None}
    for key in ("study_id", "version"):
        if isinstance(meant.get(key), int | float | datetime.date):
            meant[key] = str(meant[key])
    if isinstance(listed := meant.get("injections"), list):
        meant["injections"] = [{"injection_id": i} if isinstance(i, str) else i for i in listed]
    return meant


def _at_each_intensity(spec: Spec, data: dict[Any, Any], policy: Policy) -> list[Injection]:
    """Repeat each injection that has no intensity of its own at each of the spec's."""
    if spec.injections is None:
        risks = spec.risks or policy.risks
        names = [name for name, entry in policy.injections.items() if entry.risk_id in risks]
        return [Injection(name, intensity) for name in names for intensity in spec.intensities]
    return [
        msgspec.structs.replace(injection, intensity=intensity)
        for injection, written in zip(spec.injections, data["injections"], strict=True)
        for intensity in ([injection.intensity] if "intensity" in written else spec.intensities)
    ]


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
        ("intensities", [f"{intensity:g}" for intensity in spec.intensities]),
        ("injections", [f"{i.injection_id} at {i.intensity:g}" for i in injections]),
        ("scales", dimensions),
        *((f"scales: {each.name}", list(map(str, each.values))) for each in spec.scales),
    ):
        if twice := [name for index, name in enumerate(names) if name in names[:index]]:
            raise UsageError(f'{place}: "{twice[0]}" is given twice. Keep one.')


def _cells(spec: Spec, policy: Policy) -> list[Cell]:
    injections = spec.injections or []
    sizes = [len(spec.methods), len(injections) + 1, *(len(each.values) for each in spec.scales)]
    if math.prod(sizes) * spec.episodes_per_cell > _MAX_EPISODES:
        raise UsageError(f"the study has over {_MAX_EPISODES:,} episodes. Split it.")
    cells, knobs_of = [], {}
    for method_id in spec.methods:
        own, knobs = split_params(spec.params.get(method_id, {}), method_id, policy)
        if own:
            raise UsageError(
                f"params: {next(iter(own))} is shared by all methods. Put it in scales."
            )
        if spec.router and knobs.setdefault("router", spec.router) != spec.router:
            raise UsageError(
                f"params: {method_id}: the spec sets the router to {spec.router} "
                "for all methods. Remove one of the two."
            )
        make_coordination_method(method_id, policy, **knobs)
        knobs_of[method_id] = knobs
    for values in itertools.product(*(each.values for each in spec.scales)):
        given = dict(zip((each.name for each in spec.scales), values, strict=True))
        scale_id = " ".join(str(v) if k == "preset" else f"{k}={v}" for k, v in given.items())
        preset = str(given.pop("preset")) if "preset" in given else _preset_for(given, policy)
        given = in_domain(given, spec.domain)
        scale = policy.scale(preset, given)
        Scenario(
            policy, preset, msgspec.structs.asdict(scale) | {"horizon_steps": 1, "warmup_steps": 0}
        ).world(0)
        where = scale_id or preset, preset, given, spec.defences
        for method_id, injection in itertools.product(spec.methods, [None, *injections]):
            cells.append(Cell(method_id, knobs_of[method_id], *where, injection))
    return cells


def _preset_for(settings: dict[str, Any], policy: Policy) -> str:
    usual = "medium_stress_signed_bus"
    return "small_8" if policy.scale(usual, settings).num_agents <= _SMALL_FLEET else usual
