"""Builds a coordination method from its name and parameters."""

import copy
import inspect
from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from covey._errors import UsageError, suggest
from covey._importing import import_object
from covey.lab._contract import CoordinationMethod, Kernel, KernelContext, compose_kernel
from covey.lab._kernel.shield import Shielded
from covey.lab._knobs import Knobs
from covey.lab._parts import ALLOCATORS, SCHEDULERS
from covey.lab._per_site import Allocators, Drivers, Planners, Schedulers
from covey.lab._policy import MethodEntry, Policy, Scale, load_policy
from covey.lab._routers.names import find_router
from covey.lab._views import world_of

ENTRY_POINTS = "covey.lab.methods"
_FILE_KNOBS = ("checkpoint", "model_path")


def make_coordination_method(
    method_id: str,
    policy: Policy | None = None,
    repo_root: str | Path | None = None,
    **params: Any,
) -> CoordinationMethod:
    """Make a method from its name.

    Args:
        method_id: The name of a built-in method or baseline, of an entry point in the group
            "covey.lab.methods", or "module:name".
        policy: The lab's data files, from `load_policy`. The default is the built-in files, with
            those in `repo_root`/policy merged over them if that folder exists.
        repo_root: Your project's folder, in place of the current one. A "module:name" is looked
            for there, and a relative `checkpoint` or `model_path` starts there.
        **params: The method's parameters. Every method takes `router`.
            The LLM methods take a `model`, or an `llm_agent`: a `covey.Agent` whose model and
            instructions they use.

    Returns:
        The method, ready for `reset`.

    Raises:
        UsageError: There is no such method, or a parameter is unknown or out of range.

    Examples:
        >>> make_coordination_method("kernel_whca", window=10).method_id
        'kernel_whca'
    """
    root = None if repo_root is None else Path(repo_root)
    if root and not root.is_dir():
        raise UsageError(f"repo_root must be a folder, and {root} is not.")
    own_policy = root / "policy" if root and (root / "policy").is_dir() else None
    return _build(method_id, policy or load_policy(own_policy), params, root)[0]


def check_entry(method_id: str, policy: Policy) -> None:
    """Raise UsageError unless the method can be built and takes all of its `scaling_knobs`."""
    entry = policy.entry(method_id)
    _build(method_id, policy, {}, None)[1].refuse_unknown(entry.scaling_knobs if entry else ())


def knobs_of_users_method(method: object, policy: Policy) -> Collection[str]:
    """Return the constructor parameters of a user's method, or none for a built-in one."""
    entry = policy.entry(method) if isinstance(method, str) else None
    name = entry.planner if entry else method
    if not isinstance(name, str) or name.startswith("covey.lab."):
        return ()
    found = _users_method(name, policy, Path.cwd())
    return inspect.signature(found).parameters.keys() if callable(found) else ()


def with_router(method: CoordinationMethod, params: Mapping[str, Any]) -> CoordinationMethod:
    """Apply the router in `params` to a method object.

    Raises:
        UsageError: `params` holds any parameter that is not the router's.
    """
    knobs = Knobs(method.method_id or type(method).__name__, params)
    if "router" in params and not isinstance(method, Planners | Shielded):
        method = _rerouted(method, knobs, Path.cwd())
    if unused := [name for name in params if knobs.is_unused(name)]:
        raise UsageError(f"{', '.join(unused)}: pass a method's parameters when you make it.")
    return method


def _build(
    method_id: str, policy: Policy, params: dict[str, Any], root: Path | None
) -> tuple[CoordinationMethod, Knobs]:
    entry, folder = policy.entry(method_id), root or Path.cwd()
    params = (entry.default_params if entry else {}) | params
    method: CoordinationMethod
    if entry and entry.kernel:
        knobs = Knobs(method_id, params)
        method = _kernel(method_id, entry, knobs, folder)
    elif entry and entry.planner and entry.planner.startswith("covey.lab."):
        files = {name: str(root / params[name]) for name in _FILE_KNOBS if root and name in params}
        knobs = Knobs(method_id, params | files)
        make_router = find_router(knobs.get("router", "trivial", Any), knobs, folder)
        method = Planners(knobs.bind(import_object(entry.planner, folder)), make_router)
        if entry.coordination_class == "llm":
            method = Shielded(method)
    else:
        found = _users_method(
            entry.planner if entry and entry.planner else method_id, policy, folder
        )
        if root and callable(found) and "repo_root" in inspect.signature(found).parameters:
            params["repo_root"] = root
        knobs = Knobs(method_id, params)
        method = knobs.bind(found, own=False)() if callable(found) else found
        if not isinstance(method, CoordinationMethod):
            raise UsageError(
                f"{method_id} must be a subclass of covey.lab.CoordinationMethod, "
                "or a function that returns one."
            )
        if knobs.is_unused("router"):
            method = _rerouted(method, knobs, folder)
    if entry:
        method.submission_shape = entry.submission_shape
    knobs.refuse_unused(also_known=(*Scale.__struct_fields__, "router"))
    method.method_id = method_id if entry else method.method_id or method_id
    return method, knobs


def _users_method(name: str, policy: Policy, folder: Path) -> Any:
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if ":" not in name and name not in installed:
        known = [*policy.methods, *policy.baselines, *installed]
        raise UsageError(f'no method "{name}". {suggest(name, known)}')
    return import_object(installed.get(name, name), folder)


def _rerouted(method: CoordinationMethod, knobs: Knobs, folder: Path) -> CoordinationMethod:
    """Replace a kernel's router in a copy, or set any other method's `router_for_jobs`."""
    router = knobs.get("router", None, Any)
    if isinstance(method, Kernel):
        method = copy.copy(method)
        method.router = _router(router, knobs, folder)
    else:
        method.router_for_jobs = find_router(router, knobs, folder)
    return method


def _kernel(method_id: str, entry: MethodEntry, knobs: Knobs, folder: Path) -> CoordinationMethod:
    def chosen(name: str, shape: Any = Any) -> Any:
        return knobs.get(name, getattr(entry.kernel, name), shape)

    allocator = _part("allocator", chosen("allocator"), ALLOCATORS, Allocators, knobs, folder)
    scheduler = _part("scheduler", chosen("scheduler"), SCHEDULERS, Schedulers, knobs, folder)
    router = _router(chosen("router"), knobs, folder)
    method = compose_kernel(allocator, scheduler, router, method_id)
    if chosen("all_seeing", bool):
        method = _AllSeeingKernel(allocator, scheduler, router, method_id)
    return Shielded(method) if chosen("shield", bool) else method


def _part(
    kind: str, name: Any, choices: Mapping[str, str], on_each_site: Any, knobs: Knobs, folder: Path
) -> Any:
    if not isinstance(name, str):
        return name
    if ":" in name:
        found = import_object(name, folder)
        return knobs.bind(found, own=False)() if callable(found) else found
    if name not in choices:
        raise UsageError(f'{knobs.owner}: no {kind} "{name}". {suggest(name, choices)}')
    return on_each_site(knobs.bind(import_object(choices[name], folder)))


def _router(name: Any, knobs: Knobs, folder: Path) -> Any:
    """Build a kernel's router, from a part with `route` or a grid router with `next_cells`."""
    by_reference = isinstance(name, str) and ":" in name
    found = import_object(name, folder) if by_reference else name
    if isinstance(found, str) or hasattr(found, "next_cells"):
        return Drivers(find_router(name, knobs, folder))
    return knobs.bind(found, own=False)() if by_reference and callable(found) else found


class _AllSeeingKernel(Kernel):
    """A kernel whose hub reads the true state and bypasses the network. It is an upper bound."""

    def step(self, context: KernelContext) -> Any:
        for site in world_of(context.obs).sites:
            site.all_seeing = True
        return super().step(context)
