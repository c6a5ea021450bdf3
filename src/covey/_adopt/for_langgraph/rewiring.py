"""A copy of an object in which some of the things that it reaches are replaced.

A compiled graph has no hook for its models: its nodes hold them in closures and globals. So
whatever leads to one is copied, and everything else is shared with the original.
"""

import copy
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import pydantic

from covey._errors import UsageError
from covey._importing import is_users_module

_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, type)


class _Globals(dict[str, Any]):
    """A module's globals as they are at each reading, but for those that are replaced."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in module.items() if key.startswith("__")})
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def rewired(root: Any, replace: Callable[[Any], Any], may_enter: Callable[[Any], bool]) -> Any:
    """`replace` gives what is to stand for an object, or `None`. It is asked once about each.

    Functions, methods, partials, lists, tuples and dicts are looked into, and so are the attributes
    of objects for which `may_enter` is true.
    """
    found: dict[int, Any] = {id(root): root}
    parts: dict[int, dict[Any, Any]] = {}
    holders: dict[int, list[int]] = {}
    copies: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        each = waiting.pop()
        if (replacement := replace(each)) is not None:
            copies[id(each)] = replacement
            continue
        parts[id(each)] = dict(_parts_of(each, may_enter))
        for part in reversed(parts[id(each)].values()):
            if isinstance(part, str | int | float | None):
                continue
            holders.setdefault(id(part), []).append(id(each))
            if id(part) not in found:
                found[id(part)] = part
                waiting.append(part)

    changed, waiting = set(copies), list(copies)
    while waiting:
        new = [holder for holder in holders.get(waiting.pop(), ()) if holder not in changed]
        changed.update(new)
        waiting += new

    # What can be changed is made empty first and filled later, since it may be part of a cycle.
    unfilled: list[tuple[Any, Callable[[Any, Any], None]]] = []

    def copy_of(each: Any) -> Any:
        if id(each) in changed and id(each) not in copies:
            copies[id(each)], put = _shell(each, parts[id(each)], copy_of)
            if put is not None:
                unfilled.append((each, put))
        return copies.get(id(each), each)

    result = copy_of(root)
    while unfilled:
        original, put = unfilled.pop()
        for key, part in parts[id(original)].items():
            if id(part) in changed:
                put(key, copy_of(part))
    return result


def as_subclass(original: pydantic.BaseModel, methods: dict[str, Any], **fields: Any) -> Any:
    """A copy that is still of the original's class, as `bind_tools` and `isinstance` expect."""
    kind, twin = type(original), original.model_copy(update=fields)
    body = {"__module__": kind.__module__, "model_config": {"defer_build": True}, **methods}
    object.__setattr__(
        twin,
        "__class__",
        types.new_class(kind.__name__, (kind,), {}, lambda space: space.update(body)),
    )
    return twin


def _parts_of(each: Any, may_enter: Callable[[Any], bool]) -> Iterator[tuple[Any, Any]]:
    if isinstance(each, _LEAVES):
        return
    if isinstance(each, types.FunctionType):
        yield from enumerate(each.__closure__ or ())
        yield from (
            (("attribute", n), getattr(each, n)) for n in ("__defaults__", "__kwdefaults__")
        )
        if is_users_module(each.__globals__):
            names = _global_names(each.__code__, "LOAD_GLOBAL")
            yield from (
                (name, each.__globals__[name]) for name in names if name in each.__globals__
            )
    elif isinstance(each, types.CellType):
        try:
            yield "cell_contents", each.cell_contents
        except ValueError:  # it is empty
            return
    elif isinstance(each, types.MethodType):
        yield from enumerate([each.__func__, each.__self__])
    elif isinstance(each, functools.partial):
        yield from enumerate([each.func, each.args, each.keywords])
    elif type(each) is list or isinstance(each, tuple):
        yield from enumerate(each)
    elif type(each) is dict:
        yield from each.items()
    elif hasattr(each, "__dict__") and may_enter(each):
        yield from vars(each).items()


def _global_names(code: types.CodeType, operation: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner, operation)


def _shell(
    each: Any, parts: dict[Any, Any], copy_of: Callable[[Any], Any]
) -> tuple[Any, Callable[[Any, Any], None] | None]:
    """A copy, and how to put a part into it if that is still to be done."""
    if isinstance(each, types.FunctionType):
        return _function_shell(each, copy_of)
    if isinstance(each, types.CellType):
        cell = types.CellType()
        return cell, functools.partial(setattr, cell)
    if isinstance(each, types.MethodType):
        return types.MethodType(*map(copy_of, parts.values())), None
    if isinstance(each, functools.partial):
        keywords = copy_of(each.keywords)
        made = functools.partial(copy_of(each.func), *copy_of(each.args), **keywords)
        vars(made).update(vars(each))
        made.keywords.update({key: copy_of(value) for key, value in each.keywords.items()})
        return made, None
    if isinstance(each, tuple):
        return tuple.__new__(type(each), map(copy_of, each)), None
    shell = copy.copy(each)
    return shell, (shell if type(each) in (list, dict) else vars(shell)).__setitem__


def _function_shell(
    function: types.FunctionType, copy_of: Callable[[Any], Any]
) -> tuple[Any, Callable[[Any, Any], None]]:
    space = function.__globals__
    if is_users_module(space):
        for name in _global_names(function.__code__, "STORE_GLOBAL"):
            raise UsageError(
                f'{function.__qualname__} sets the global "{name}", which a resumed run would set '
                "again. Keep that value in the graph's state."
            )
        space = _Globals(space)
    cells = tuple(map(copy_of, function.__closure__ or ()))
    made = types.FunctionType(function.__code__, space, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(made, name, getattr(function, name))
    vars(made).update(vars(function))

    def put(key: Any, part: Any) -> None:
        if isinstance(key, str):
            space[key] = part
        elif isinstance(key, tuple):
            setattr(made, key[1], part)

    return made, put
