"""What an adapter for one framework provides."""

import abc
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_origin

from covey._adopt.bridge import Bridge
from covey._errors import UsageError
from covey._runtime import ToolOptions


class FoundTool(NamedTuple):
    """One of the agent's tools, as its framework describes it."""

    description: str
    schema: dict[str, Any]
    # What the framework's own settings come to, such as `approval`. The user's options win.
    options: ToolOptions
    # An option that the user must give, because covey cannot tell, and the reason.
    needs: tuple[str, str] | None = None


class Adapter(abc.ABC):
    """Runs one agent's own loop, with its model calls and tool calls sent over a `Bridge`.

    The user's object is never changed. Making an adapter raises `UsageError` for whatever in the
    agent cannot be made safe.

    Attributes:
        tools: By name, those of the agent and of all that it hands off to.
        output: The type of its answers, if that is known.
        settings: What a recorded run relies on, beside the tools, as plain data.
    """

    description = ""
    model_name = "its model"
    output: Any = Any

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.tools: dict[str, FoundTool] = {}
        self.settings: list[Any] = []

    @abc.abstractmethod
    async def run(self, bridge: Bridge) -> Any:
        """Play one turn, and give the answer. It must make no call on the `Context` itself."""

    def __reduce__(self) -> tuple[Callable[..., "Adapter"], tuple[Any, ...]]:
        """An agent holds clients and locks, so another process imports it and adapts it anew."""
        for name, module in list(sys.modules.items()):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if value is self.agent and name != "__main__":
                    return _adapt_imported, (type(self), name, attribute)
        raise UsageError(
            "Other processes must import an adopted agent. Keep it in a variable at the top "
            "level of a module that is not the main script, or use one job."
        )


def _adapt_imported(kind: type[Adapter], module: str, attribute: str) -> Adapter:
    return kind(getattr(importlib.import_module(module), attribute))


def any_of(kinds: Sequence[Any]) -> Any:
    """Their union, or `Any` if one is not a type, such as a function that makes the output."""
    are_types = all(isinstance(kind, type) or get_origin(kind) for kind in kinds)
    return functools.reduce(operator.or_, kinds) if kinds and are_types else Any


def provider_runs(tool: str) -> UsageError:
    return UsageError(
        f"{tool} is run by the provider or the framework itself, where covey can neither record "
        "nor refuse it. Put it behind a function tool."
    )
