"""Walks what covey offers: its public names, their methods, and the types in their signatures."""

import importlib
import inspect
import pkgutil
import typing

import covey

INSIDE = [module.name for module in pkgutil.iter_modules(covey.__path__)]
MODULES = ["covey", *(f"covey.{name}" for name in INSIDE if not name.startswith("_"))]
# Users get these from covey, and never make one.
MADE_BY_COVEY = {
    "covey.Context",
    "covey.Result",
    "covey.serve.App",
    *(
        f"covey.types.{name}"
        for name in [
            "GroupMemory",
            "HistoryWindow",
            "Network",
            "Participant",
            "Replica",
            "TurnMemory",
        ]
    ),
}
# The parts of these are the parts of a documented JSON or YAML file.
READ_AS_DATA = {
    "covey.audit.Report",
    "covey.liveness.ScenarioReport",
    "covey.types.LabPolicy",
    "covey.types.LabSummary",
}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "covey"


def exported():
    """Every public function and class, by the name under which it is imported."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            if is_ours(thing) and (inspect.isclass(thing) or inspect.isfunction(thing)):
                yield f"{module.__name__}.{name}", thing


def functions():
    """Every public function, constructor, method and property, with its public name."""
    seen = set()
    for name, thing in exported():
        for place, function in methods(name, thing) if inspect.isclass(thing) else [(name, thing)]:
            if function not in seen:
                seen.add(function)
                yield place, function


def methods(name, cls):
    for attribute in dir(cls):
        found = inspect.getattr_static(cls, attribute, None)
        for unwrapped in ("fget", "__func__", "func"):
            found = getattr(found, unwrapped, found)
        is_public = attribute in ("__init__", "__call__") or not attribute.startswith("_")
        if attribute == "__init__" and name in MADE_BY_COVEY:
            continue
        # The constructor that `dataclass` writes has no source.
        if is_public and inspect.isfunction(found) and is_ours(found):
            if inspect.unwrap(found).__code__.co_filename.endswith(".py"):
                yield f"{name}.{attribute}", found


def types_in_signatures():
    """Each class of covey's that a public function or field takes or gives, with the place."""
    records = [
        (name, thing)
        for name, thing in exported()
        if inspect.isclass(thing) and name not in READ_AS_DATA
    ]
    for place, thing in [*functions(), *records]:
        if place.rpartition(".")[0] in READ_AS_DATA:
            continue
        for name, hint in typing.get_type_hints(thing).items():
            if not name.startswith("_"):
                yield from ((found, place) for found in classes_in(hint))


def classes_in(hint):
    origin = typing.get_origin(hint) or hint
    if inspect.isclass(origin) and is_ours(origin):
        yield origin
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(inner)
