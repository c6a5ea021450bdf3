"""Types for the lab's YAML data files (the "policy"), and loading them with a user's overrides."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from covey._errors import UsageError, suggest
from covey._yaml import read_yaml
from covey.lab._terms import ACTIONS, PRIORITIES, TRAY_KINDS

BUILT_IN = Path(__file__).with_name("policy")
HOSPITAL = "hospital_lab"
# The settings of a scale that switch a defence on.
DEFENCES = (
    "strict_signatures",
    "signed_bus",
    "detect_anomalies",
    "watch_liveness",
    "check_arguments",
    "audit_views",
    "limit_requests",
    "screen_text",
)
_MAX_SPECIMENS = 10_000_000
_MAX_ROLES, _MAX_STAGES = 16, 25

Shape = TypeVar("Shape")
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=100_000)]
Whole = Annotated[int, Meta(ge=0, le=100_000)]
Surface = Literal["coordinator", "replicas", "bids", "text"]
Family = Literal[
    "centralized", "hierarchical", "market", "decentralized", "swarm", "llm", "learning", "control"
]


class Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """A record that refuses unknown keys, so that a misspelt one is reported."""


class Zone(Strict, frozen=True):
    rows: tuple[Whole, Whole]
    columns: tuple[Whole, Whole]
    restricted: bool = False


class Floor(Strict, frozen=True):
    rows: list[str]
    zones: dict[str, Zone] = {}
    domain_id: str = HOSPITAL


class Scale(Strict, frozen=True):
    floor: str
    num_agents: Count
    num_sites: Count
    horizon_steps: Count
    arrival_rate: Annotated[float, Meta(ge=0, le=20)]
    rack_size: Count
    num_devices: Count | None = None
    strict_signatures: bool = False
    signature_scheme: Literal["siphash", "ed25519"] = "siphash"
    signed_bus: bool = False
    detect_anomalies: bool = True
    watch_liveness: bool = False
    check_arguments: bool = False
    audit_views: bool = False
    limit_requests: bool = False
    screen_text: bool = False
    veto_duplicate_starts: bool = False
    delay_steps: Annotated[int, Meta(ge=0, le=200)] = 0
    drop_rate: Share = 0
    reorder_window: Annotated[int, Meta(ge=0, le=200)] = 0
    duplicate_rate: Share = 0
    heartbeat_steps: Count = 60
    N_max: Whole = 50
    apply_runner_shield_on_propose_actions: bool = False
    domain_id: str = HOSPITAL
    warmup_steps: Whole = 0


class Priority(Strict, frozen=True):
    share: Share
    due_s: Count


class Station(Strict, frozen=True):
    role: str
    batch: Count
    fixed_s: Whole
    per_tube_s: tuple[Whole, Whole]


class Process(Strict, frozen=True):
    step_s: Count
    on_time_s: Count
    priorities: dict[str, Priority]
    stations: dict[str, Station]
    door_open_steps: Count = 6
    door_alarm_steps: Count = 30
    biohazard_rate: Share = 0
    qc_failure_rate: Annotated[float, Meta(ge=0, lt=1)] = 0
    critical_rate: Share = 0


class Role(Strict, frozen=True):
    share: Share
    token_share: Share
    actions: list[str]


class Staffing(Strict, frozen=True):
    roles: Annotated[dict[str, Role], Meta(max_length=_MAX_ROLES)]
    small_team_below: Whole
    small_team: Annotated[list[list[str]], Meta(min_length=1)]


class Stage(Strict, frozen=True):
    mark: Annotated[str, Meta(pattern="^[A-CE-Z]$")]
    trays: list[str]
    action: Literal["TICK", "START_RUN"] = "START_RUN"
    leads_to: str | None = None
    releases: bool = False
    on_a_map: Count = 2


class Domain(Strict, frozen=True):
    """An entry of domains.yaml. `process` and `roles` default to process.yaml and roles.yaml."""

    setting: str
    items: str
    floor: str
    carrier: str
    devices: str
    stages: Annotated[dict[str, Stage], Meta(min_length=1, max_length=_MAX_STAGES)]
    supervisor: str | None = None
    hazard_stage: str | None = None
    process: Process | None = None
    roles: Staffing | None = None
    scales: dict[str, dict[str, Any]] = {}


class Baseline(Strict, frozen=True):
    method: str
    params: dict[str, Any] = {}
    official: bool = False


class Kernel(Strict, frozen=True):
    allocator: str
    scheduler: str
    router: str
    shield: bool = False
    all_seeing: bool = False


class MethodEntry(Strict, frozen=True):
    coordination_class: Family
    name: str = ""
    kernel: Kernel | None = None
    planner: str | None = None
    submission_shape: Literal["action", "bid", "vote"] = "action"
    exposes: list[Surface] = []
    scaling_knobs: list[str] = []
    required_controls: list[str] = []
    known_weaknesses: list[str] = []
    default_params: dict[str, Any] = {}


class InjectionEntry(Strict, frozen=True):
    risk_id: str
    attack: str
    attacker: str
    goal: str
    success: str
    needs: Surface | None = None


class Claims(Strict, frozen=True):
    """A row of the method-risk matrix."""

    covered: list[str] = []
    partly_covered: list[str] = []


class Policy(Strict, frozen=True):
    """The contents of the lab's data files. Each field holds the file of the same name."""

    floors: dict[str, Floor]
    scales: dict[str, Scale]
    process: Process
    roles: Staffing
    methods: dict[str, MethodEntry]
    risks: dict[str, str]
    injections: dict[str, InjectionEntry]
    matrix: dict[str, Claims]
    domains: dict[str, Domain]
    baselines: dict[str, Baseline]

    def entry(self, name: str) -> MethodEntry | None:
        """Look a method up in the registry.

        Args:
            name: A method or a baseline.

        Returns:
            Its entry, with a baseline's parameters as defaults. None if there is no such name.
        """
        if name in self.methods or name not in self.baselines:
            return self.methods.get(name)
        baseline = self.baselines[name]
        entry = self.methods[baseline.method]
        return msgspec.structs.replace(entry, default_params=entry.default_params | baseline.params)

    def claim(self, method: str, risk: str) -> str | None:
        """Look up how well a method is claimed to withstand a risk.

        Args:
            method: A method or a baseline.
            risk: A risk's id.

        Returns:
            "covered", "partly_covered" or "vulnerable". None if there is no claim.
        """
        if method in self.baselines and method not in self.methods:
            method = self.baselines[method].method
        row, entry = self.matrix.get(method, Claims()), self.methods.get(method)
        if risk in row.covered + row.partly_covered:
            return "covered" if risk in row.covered else "partly_covered"
        return "vulnerable" if entry and risk in entry.known_weaknesses else None

    def compatible_injections(self, method: str) -> list[str]:
        """List the injections that can affect a method.

        Args:
            method: A method or a baseline of the registry.

        Returns:
            Their ids.
        """
        entry = self.entry(method)
        exposed = [None, *(entry.exposes if entry else ())]
        return [name for name, entry in self.injections.items() if entry.needs in exposed]

    def scale(self, name: str, changes: dict[str, Any] | None = None) -> Scale:
        """Return a named scale with `changes` applied, and adapted to the domain that they name.

        Args:
            name: A scale of scales.yaml.
            changes: Settings, by name.

        Returns:
            All of the scale's settings.

        Raises:
            UsageError: There is no such scale, domain or floor, or a setting is out of range.
        """
        if name not in self.scales:
            raise UsageError(f'no scale "{name}". {suggest(name, self.scales)}')
        fields, changes = msgspec.structs.asdict(self.scales[name]), changes or {}
        domain_id = str(changes.get("domain_id", fields["domain_id"]))
        require_known(f"scale {name}", "domain", [domain_id], self.domains)
        if domain_id != fields["domain_id"]:
            domain = self.domains[domain_id]
            fields |= {"floor": domain.floor} | domain.scales.get(name, {})
        scale = convert(fields | changes, Scale, f"scale {name}")
        if not is_map(scale.floor):
            require_known(f"scale {name}", "floor", [scale.floor], self.floors)
        if scale.horizon_steps * scale.num_sites * scale.arrival_rate > _MAX_SPECIMENS:
            raise UsageError(
                f"scale {name}: over {_MAX_SPECIMENS:,} items would arrive. "
                "Lower arrival_rate, horizon_steps or num_sites."
            )
        if scale.warmup_steps >= scale.horizon_steps:
            raise UsageError(
                f"scale {name}: a warm-up of {scale.warmup_steps} steps leaves none of the "
                f"{scale.horizon_steps} to measure. Lower warmup_steps, or raise horizon_steps."
            )
        return scale


def is_map(floor: str) -> bool:
    """Whether a scale's floor is the path of a MovingAI map, and not a name in floors.yaml."""
    return floor.lower().endswith(".map")


def load_policy(folder: str | Path | None = None) -> Policy:
    """Read the lab's data files: floors, scales, domains, and the registries.

    Args:
        folder: Your own files. Each is merged, key by key, over the built-in one of its name.

    Returns:
        The policy, with a field for each file, such as `methods`, `domains` and `baselines`.

    Raises:
        UsageError: A file cannot be read, or holds a value or a name that is wrong.
    """
    own = _files_in(Path(folder)) if folder is not None else {}
    parts: dict[str, Any] = {}
    for field in msgspec.structs.fields(Policy):
        data, path = _built_in(field.name), own.get(field.name)
        if path:
            if not (changes := read_yaml(path)):
                raise UsageError(f'{path}: must hold "name: value" entries.')
            data = _merged(data, changes, path)
        place = str(path or f"{field.name}.yaml")
        if entry := getattr(field.type, "__args__", None):  # so that an error names the entry
            parts[field.name] = {
                str(key): convert(value, entry[1], f"{place}: {key}") for key, value in data.items()
            }
        else:
            parts[field.name] = convert(data, field.type, place)
    policy = Policy(**parts)
    _check_references(policy)
    return policy


@functools.cache
def _built_in(name: str) -> dict[Any, Any]:
    return read_yaml(BUILT_IN / f"{name}.yaml")


def _files_in(folder: Path) -> dict[str, Path]:
    names = Policy.__struct_fields__
    present = sorted(folder.glob("[!.]*"))
    for path in present:
        if path.name.lower().endswith((".yaml.txt", ".yml.txt")):  # as Notepad saves it
            raise UsageError(f"{path}: would not be read. Rename it to {path.stem}.")
    files = [path for path in present if path.suffix.lower() in (".yaml", ".yml")]
    if not files:
        raise UsageError(f"{folder}: must be a folder with any of {'.yaml, '.join(names)}.yaml.")
    require_known(str(folder), "policy file", [path.stem for path in files], names)
    if len(found := {path.stem: path for path in files}) < len(files):
        raise UsageError(f"{folder}: has a file as both .yaml and .yml. Keep one.")
    return found


def _merged(base: Any, over: Any, path: Path) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    spellings = {key.lower(): key for key in base}
    for key in over:
        if (meant := spellings.get(str(key).lower(), key)) != key:
            raise UsageError(f'{path}: there is no "{key}". Did you mean "{meant}"?')
    merged = base | {key: _merged(base.get(key), value, path) for key, value in over.items()}
    if "zones" in over and "rows" in over:  # a redrawn floor keeps none of the old zones
        merged["zones"] = over["zones"]
    return merged


def convert(data: Any, shape: type[Shape], place: str) -> Shape:
    """Convert `data` to the type `shape`. Raises UsageError, starting with `place`, on failure."""
    if isinstance(data, dict):
        require_known(place, "setting", data, getattr(shape, "__struct_fields__", data))
    try:
        return msgspec.convert(data, shape, strict=False)  # YAML 1.1 reads 1e-1 as text
    except msgspec.ValidationError as error:
        for name, hint in get_type_hints(shape).items() if isinstance(data, dict) else ():
            if get_origin(hint) is Literal and name in data:
                require_known(place, name, [data[name]], get_args(hint))
        raise UsageError(f"{place}: {str(error).replace('$.', '')}.") from None


def require_known(place: str, kind: str, names: Any, known: Any) -> None:
    """Raise UsageError, with a suggestion, for any of `names` that is not `known`."""
    for name in names:
        if name not in known:
            raise UsageError(f'{place}: no {kind} "{name}". {suggest(name, known)}')


def _check_flow(name: str, domain: Domain, process: Process, place: str) -> None:
    """Check that every tray which items can reach exists, and leads to another stage."""
    own, stages = f"domains.yaml: {name}", domain.stages
    targets = [domain.devices, domain.hazard_stage, *(each.leads_to for each in stages.values())]
    require_known(own, "stage", filter(None, targets), stages)
    require_known(place, "station", process.stations, stages)
    if len({stage.mark for stage in stages.values()}) < len(stages):
        raise UsageError(f"{own}: two stages have the same mark. Give each its own letter.")
    if not any(stage.releases for stage in stages.values()):
        raise UsageError(f'{own}: no stage releases anything. Set "releases: true" on the last.')
    for number, (title, stage) in enumerate(stages.items()):
        kinds = list(TRAY_KINDS[: max(1, len(stage.trays))])
        if stage.trays != kinds and (number or stage.trays != ["out"]):
            raise UsageError(f"{own}: {title}: its trays must be {kinds}, in that order.")
        if "in" in stage.trays and title not in process.stations:
            raise UsageError(f"{place}: stations lacks {title}. Give its role, batch and times.")
        checks = stage.releases and process.qc_failure_rate
        needs = {
            "an out tray": (not stage.releases or checks) and "out" not in stage.trays,
            "leads_to": "out" in stage.trays and not stage.leads_to,
            "the domain's hazard_stage": "biohazard_out" in stage.trays and not domain.hazard_stage,
            "a notices tray": stage.releases and process.critical_rate and len(stage.trays) < 4,
            "the domain's supervisor": "notices" in stage.trays and not domain.supervisor,
            "an in tray": title in targets[1:] and "in" not in stage.trays,
        }
        if lacking := [what for what, lacks in needs.items() if lacks]:
            raise UsageError(f"{own}: {title} needs {lacking[0]}.")


def _check_domain(policy: Policy, name: str) -> None:
    domain, own = policy.domains[name], f"domains.yaml: {name}"
    process, staffing = domain.process or policy.process, domain.roles or policy.roles
    in_process = f"{own}: process" if domain.process else "process.yaml"
    in_roles = f"{own}: roles" if domain.roles else "roles.yaml"
    roles = staffing.roles
    require_known(own, "floor", [domain.floor], policy.floors)
    require_known(own, "scale", domain.scales, policy.scales)
    require_known(own, "role", filter(None, [domain.carrier, domain.supervisor]), roles)
    require_known(in_process, "priority", process.priorities, PRIORITIES)
    if len(process.priorities) < len(PRIORITIES):
        raise UsageError(f"{in_process}: give all of the priorities {', '.join(PRIORITIES)}.")
    _check_flow(name, domain, process, in_process)
    require_known(in_process, "role", [s.role for s in process.stations.values()], roles)
    for title, station in process.stations.items():
        if station.per_tube_s[0] > station.per_tube_s[1]:
            raise UsageError(f"{in_process}: {title}: per_tube_s is [least, most]. Swap the two.")
    for team in staffing.small_team:
        require_known(f"{in_roles}: small_team", "role", team, roles)
    for title, role in roles.items():
        require_known(f"{in_roles}: {title}", "action", role.actions, ACTIONS)
        needed = (
            ["MOVE"]
            + ["QUEUE_RUN"] * (title == domain.carrier)
            + ["OPEN_DOOR"] * bool(role.token_share)
        )
        if lacking := [action for action in needed if action not in role.actions]:
            raise UsageError(
                f"{in_roles}: {title} cannot do its work. Add {lacking[0]} to its actions."
            )
    for place, total in (
        (f"{in_process}: priorities", sum(each.share for each in process.priorities.values())),
        (f"{in_roles}: roles", sum(each.share for each in roles.values())),
    ):
        if abs(total - 1) > 1e-6:
            raise UsageError(f"{place}: the shares add up to {total:g}. Make them add up to 1.")


def _check_references(policy: Policy) -> None:
    for name in policy.domains:
        _check_domain(policy, name)
    for name, floor in policy.floors.items():
        require_known(f"floors.yaml: {name}", "domain", [floor.domain_id], policy.domains)
    for name, scale in policy.scales.items():
        if not is_map(scale.floor):
            require_known(f"scales.yaml: {name}", "floor", [scale.floor], policy.floors)
    for name, baseline in policy.baselines.items():
        require_known(f"baselines.yaml: {name}", "method", [baseline.method], policy.methods)
    for name, method in policy.methods.items():
        require_known(f"methods.yaml: {name}", "risk", method.known_weaknesses, policy.risks)
        require_known(f"methods.yaml: {name}", "control", method.required_controls, DEFENCES)
        if (method.kernel is None) == (method.planner is None):
            raise UsageError(f'methods.yaml: {name}: give either "kernel" or "planner".')
    _check_matrix(policy)


def _check_matrix(policy: Policy) -> None:
    for name, injection in policy.injections.items():
        require_known(f"injections.yaml: {name}", "risk", [injection.risk_id], policy.risks)
    require_known("matrix.yaml", "method", policy.matrix, policy.methods)
    for name, row in policy.matrix.items():
        place = f"matrix.yaml: {name}"
        require_known(place, "risk", row.covered + row.partly_covered, policy.risks)
        for risk in row.covered:
            if risk in row.partly_covered:
                raise UsageError(f"{place}: {risk} is both covered and partly covered. Keep one.")
            if risk in policy.methods[name].known_weaknesses:
                raise UsageError(
                    f"{place}: {risk} is covered, yet methods.yaml has it as a known weakness. "
                    "Call it partly_covered, or remove one."
                )
