"""From a method's name and its knobs to the method."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

import msgspec

from covey._errors import UsageError, suggest
from covey._importing import import_object
from covey.lab._contract import CoordinationMethod, compose_kernel
from covey.lab._driver import Driver
from covey.lab._kernel.shield import Shielded
from covey.lab._per_site import Allocators, Drivers, Planners, Schedulers
from covey.lab._policy import MethodEntry, Policy, Scale, load_policy
from covey.lab._routers.names import ROUTERS

ENTRY_POINTS = "covey.lab.methods"
# By reference, because SciPy is slow to import and few methods need it.
_PARTS: dict[str, Mapping[str, Any]] = {
    "allocator": {
        "centralized": "covey.lab._kernel.centralized:CentralizedAllocator",
        "auction": "covey.lab._kernel.auction:AuctionAllocator",
        "optimal": "covey.lab._kernel.optimal:OptimalAllocator",
    },
    "scheduler": {
        "edf": "covey.lab._kernel.edf:EdfScheduler",
        "rolling_horizon": "covey.lab._kernel.rolling_horizon:RollingHorizonScheduler",
    },
    "router": ROUTERS,
}


class Knobs:
    """Hands each part the settings that its constructor names, and refuses any left over."""

    def __init__(self, owner: str, values: Mapping[str, Any]) -> None:
        self._owner, self._values = owner, dict(values)
        self._known: list[str] = []

    def get(self, name: str, default: Any, shape: Any) -> Any:
        self._known.append(name)
        if name not in self._values:
            return default
        try:
            return msgspec.convert(self._values[name], shape, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{self._owner}: {name}={self._values[name]}: {error}.") from None

    def bind(self, make: Callable[..., Any], *, own: bool = True) -> functools.partial[Any]:
        """The first argument of one of our `own` parts is its site, and not a knob."""
        hints = typing.get_type_hints(make.__init__, include_extras=True) if own else {}
        values: dict[str, Any] = {}
        for name, parameter in list(inspect.signature(make).parameters.items())[own:]:
            if parameter.kind is parameter.VAR_KEYWORD and own:  # passed on to its base class
                values |= self.bind(cast(type, make).__mro__[1]).keywords
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._known += self._values
                values |= self._values
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                values[name] = self.get(name, parameter.default, hints.get(name, Any))
                if values[name] is parameter.empty:
                    raise UsageError(f"{self._owner} needs a value for {name}.")
        return functools.partial(make, **values)

    def refuse_unused(self, *, also_known: tuple[str, ...] = ()) -> None:
        self.refuse_unknown(self._values, also_known)

    def refuse_unknown(self, names: Iterable[str], also_known: tuple[str, ...] = ()) -> None:
        for name in names:
            if name not in self._known:
                choices = dict.fromkeys([*self._known, *also_known])
                raise UsageError(f'{self._owner} has no knob "{name}". {suggest(name, choices)}')


def make_coordination_method(
    method_id: str, policy: Policy | None = None, **params: Any
) -> CoordinationMethod:
    """A method of the registry, of an installed package's entry point, or at "module:name"."""
    return _made(method_id, policy or load_policy(), params)[0]


def check_entry(method_id: str, policy: Policy) -> None:
    """A method of the registry can be made, and has the knobs that the registry says."""
    _made(method_id, policy, {})[1].refuse_unknown(policy.methods[method_id].scaling_knobs)


def _made(
    method_id: str, policy: Policy, params: dict[str, Any]
) -> tuple[CoordinationMethod, Knobs]:
    entry = policy.methods.get(method_id)
    knobs = Knobs(method_id, (entry.default_params if entry else {}) | params)
    method: CoordinationMethod
    if entry and entry.kernel:
        method = _kernel(method_id, entry, knobs)
    elif entry and entry.planner and entry.planner.startswith("covey.lab."):
        method = Planners(knobs.bind(_load(entry.planner)))
        if entry.coordination_class == "llm":
            method = Shielded(method)
    else:
        method = _users_method(
            entry.planner if entry and entry.planner else method_id, policy, knobs
        )
    if entry:
        method.submission_shape = entry.submission_shape
    knobs.refuse_unused(also_known=Scale.__struct_fields__)
    method.method_id = method_id if entry else method.method_id or method_id
    return method, knobs


def _load(reference: Any) -> Any:
    return import_object(reference, Path.cwd()) if isinstance(reference, str) else reference


def _kernel(method_id: str, entry: MethodEntry, knobs: Knobs) -> CoordinationMethod:
    parts = []
    for kind, choices in _PARTS.items():
        name = knobs.get(kind, getattr(entry.kernel, kind), Any)
        if not isinstance(name, str):
            parts.append(name)
        elif ":" in name:
            parts.append(knobs.bind(_load(name), own=False)())
        elif name not in choices:
            raise UsageError(f'{method_id}: no {kind} "{name}". {suggest(name, choices)}')
        elif kind == "router":
            parts.append(Drivers(functools.partial(Driver, make_router=knobs.bind(choices[name]))))
        else:
            on_each_site = Allocators if kind == "allocator" else Schedulers
            parts.append(on_each_site(knobs.bind(_load(choices[name]))))
        verb = {"allocator": "allocate", "scheduler": "schedule", "router": "route"}[kind]
        if not hasattr(parts[-1], verb):
            raise UsageError(f"{method_id}: the {kind} {name} has no {verb}() method.")
    method = compose_kernel(parts[0], parts[1], parts[2], method_id)
    shielded = knobs.get("shield", entry.kernel and entry.kernel.shield, bool)
    return Shielded(method) if shielded else method


def _users_method(name: str, policy: Policy, knobs: Knobs) -> CoordinationMethod:
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if ":" not in name and name not in installed:
        raise UsageError(f'no method "{name}". {suggest(name, [*policy.methods, *installed])}')
    found = _load(installed.get(name, name))
    method = knobs.bind(found, own=False)() if callable(found) else found
    if not isinstance(method, CoordinationMethod):
        raise UsageError(f"{name} must be a subclass of covey.lab.CoordinationMethod, or make one.")
    return method
