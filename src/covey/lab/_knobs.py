"""Passes the user's parameters to the constructors of a method's parts, and checks them."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import msgspec

from covey._errors import UsageError, suggest


class Knobs:
    """The parameters ("knobs") that the user gave for one method, such as `window=10`.

    Each part takes those that its constructor names. Any that no part takes is an error.
    """

    def __init__(self, owner: str, values: Mapping[str, Any]) -> None:
        self.owner, self._values = owner, dict(values)
        self._known: list[str] = []

    def is_unused(self, name: str) -> bool:
        """Whether the user gave this knob and no part has taken it yet."""
        return name in self._values and name not in self._known

    def get(self, name: str, default: Any, shape: Any) -> Any:
        """Return the knob converted to the type `shape`, or `default` if it was not given.

        Raises:
            UsageError: The value does not fit the type.
        """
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
        """Return `make` with the knobs that its signature names filled in.

        Args:
            make: A class or function that builds a part.
            own: True for a built-in part. Its first argument is then not a knob, and the values are
                checked against its annotations.
            skip: How many leading arguments of a user's part are not knobs.

        Raises:
            UsageError: A value does not fit, or a required one is missing.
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
        """Raise UsageError for a knob that no part took. `also_known` names may be suggested."""
        self.refuse_unknown(self._values, also_known)

    def refuse_unknown(self, names: Iterable[str], also_known: tuple[str, ...] = ()) -> None:
        """Raise UsageError for any of `names` that no part asked for."""
        for name in names:
            if name not in self._known:
                hint = suggest(name, dict.fromkeys([*self._known, *also_known]))
                raise UsageError(f'{self.owner} has no parameter "{name}". {hint}')
