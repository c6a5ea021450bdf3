"""An action as a tool: how a member names it, and how several in one reply reach the pattern.

The tool changes nothing. An answered turn is not replayed on resume, so the state must change
outside it, from what the answer holds. An answer holds one action, so the calls that follow it in
the same reply travel in an argument of the first, which the model is not offered.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from covey._runtime import (
    AnyTool,
    Arguments,
    DescribedFunction,
    MergingTool,
    Parameters,
    Tool,
    TypeMismatch,
    exact_of,
    hints_of,
    signature_of,
)

# Journals hold this name.
_LATER = "later_calls"
# An action's function is handed these; the member gives its other arguments.
_SUPPLIED = ("ctx", "state")
_TEXT = Annotated[str, "Your work, or your reason."]
_Calls = list[tuple[str, str]]


class ActionTool(MergingTool):
    """The tool by which a member takes the action `name`, which leads `to` a state."""

    def __init__(self, name: str, to: object, description: str) -> None:
        plain = Tool(_function_for(name, to), name=name)
        self._own = signature_of(plain).parameters
        signature = signature_of(plain)._replace(parameters=_WithLaterCalls(self._own))
        function = DescribedFunction(plain.function, signature)
        super().__init__(function, name=name, description=description, pure=True, ends_turn=True)

    def read(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], _Calls]:
        """Unpack an answer's recorded arguments.

        Args:
            arguments: Those of `Response.action`.

        Returns:
            The action's own, as the types that its function declares; then the name and the JSON
            arguments of each call that followed it.
        """
        return self._own.load(_without_later(arguments)), list(
            map(tuple, arguments.get(_LATER, ()))
        )

    def parse(self, arguments: str) -> dict[str, Any]:
        """Check a call's arguments.

        Args:
            arguments: JSON, as a model wrote it.

        Returns:
            The arguments, as the types that the action's function declares.

        Raises:
            ValueError: They are no JSON object, or do not fit.
        """
        try:
            return self._own.load(self._own.check(_decode(arguments)))
        except (TypeMismatch, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def merge_calls(self, calls: Sequence[Any], tools: Sequence[AnyTool]) -> tuple[Any, ...]:
        """Make one call of all the actions in a model's reply.

        Args:
            calls: The reply's tool calls, in order.
            tools: What the member may call in this turn.

        Returns:
            The calls to make. Those to the member's own tools are left as they are.
        """
        actions = {tool.name: tool for tool in tools if isinstance(tool, ActionTool)}
        own = {tool.name for tool in tools} - actions.keys()
        at = next((n for n, call in enumerate(calls) if call.name in actions), len(calls))
        # A name that is not offered now may be an action of the state that the first leads to.
        later = [(call.name, call.arguments) for call in calls[at + 1 :] if call.name not in own]
        if not later:
            return tuple(calls)
        first = calls[at]
        try:
            actions[first.name].parse(first.arguments)
        except ValueError:
            pass  # it is refused, so nothing has run, and the model writes its reply again
        else:
            merged = msgspec.json.encode(_decode(first.arguments) | {_LATER: later}).decode()
            first = msgspec.structs.replace(first, arguments=merged)
        return (*calls[:at], first, *(call for call in calls[at + 1 :] if call.name in own))


class _WithLaterCalls:
    def __init__(self, own: Parameters) -> None:
        self._own = own

    @property
    def schema(self) -> dict[str, Any]:
        return self._own.schema

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        checked = self._own.check(_without_later(arguments))
        if _LATER not in arguments:
            return checked
        try:
            later = msgspec.convert(arguments[_LATER], _Calls)
        except msgspec.ValidationError:
            raise TypeMismatch(f'there is no argument "{_LATER}".') from None
        return Arguments(checked | {_LATER: list(map(list, later))}, exact_of(checked))

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return self._own.load(_without_later(data))


def _without_later(arguments: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in arguments.items() if name != _LATER}
    return Arguments(own, exact_of(arguments))


def _decode(arguments: str) -> dict[str, Any]:
    return msgspec.json.decode(arguments or "{}", type=dict[str, Any])


def _function_for(name: str, to: object) -> Callable[..., Any]:
    async def choose(**arguments: Any) -> str:
        text = next((value for value in arguments.values() if isinstance(value, str)), "")
        return f"{name}: {text}" if text else name

    if callable(to):
        hints = hints_of(to)
        parameters = [p for n, p in inspect.signature(to).parameters.items() if n not in _SUPPLIED]
    else:
        hints = {"text": _TEXT}
        parameters = [inspect.Parameter("text", inspect.Parameter.KEYWORD_ONLY, default="")]
    choose.__annotations__ = {p.name: hints.get(p.name, Any) for p in parameters} | {"return": str}
    choose.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return choose
