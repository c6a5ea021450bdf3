"""A method's settings, checked against the constructors of its parts."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import msgspec

from covey._errors import UsageError, suggest


class Knobs:
    """Hands each part the settings that its constructor names, and refuses any left over."""

    def __init__(self, owner: str, values: Mapping[str, Any]) -> None:
        self.owner, self._values = owner, dict(values)
        self._known: list[str] = []

    def is_unused(self, name: str) -> bool:
        """Whether it was given, and no part has asked for it so far."""
        return name in self._values and name not in self._known

    def get(self, name: str, default: Any, shape: Any) -> Any:
        """The knob's value as a `shape`, or `default`. Raises UsageError if it does not fit."""
        self._known.append(name)
        if name not in self._values:
            return default
        try:
            return msgspec.convert(self._values[name], shape, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{self.owner}: {name}={self._values[name]}: {error}.") from None

    def bind(
        self, make: Callable[..., Any], *, own: bool = True, skip: int = 0
    ) -> functools.partial[Any]:
        """`make`, with the knobs that it names.

        The first argument of one of our `own` parts is its site, and not a knob. Of a user's, the
        first `skip` are not.
        """
        hints = typing.get_type_hints(make.__init__, include_extras=True) if own else {}
        values: dict[str, Any] = {}
        for name, parameter in list(inspect.signature(make).parameters.items())[own + skip :]:
            if parameter.kind is parameter.VAR_KEYWORD and own:  # passed on to its base class
                values |= self.bind(cast(type, make).__mro__[1]).keywords
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._known += self._values
                values |= self._values
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                values[name] = self.get(name, parameter.default, hints.get(name, Any))
                if values[name] is parameter.empty:
                    raise UsageError(f"{self.owner} needs a value for {name}.")
        return functools.partial(make, **values)

    def refuse_unused(self, *, also_known: tuple[str, ...] = ()) -> None:
        """Raise UsageError for a knob that no part asked for. `also_known` are for the hint."""
        self.refuse_unknown(self._values, also_known)

    def refuse_unknown(self, names: Iterable[str], also_known: tuple[str, ...] = ()) -> None:
        """Raise UsageError for any of `names` that no part asked for."""
        for name in names:
            if name not in self._known:
                choices = dict.fromkeys([*self._known, *also_known])
                raise UsageError(f'{self.owner} has no knob "{name}". {suggest(name, choices)}')
