"""The errors that covey raises. A user's mistake and a run's failure are different types."""

from collections.abc import Iterable


class CoveyError(Exception):
    """The base of every error that covey raises."""


class UsageError(CoveyError):
    """A definition, an argument or a file is wrong. The message gives the place and the fix."""


class Failure(CoveyError):
    """A member, a tool, a model or the whole run failed.

    Calls through a `Context` report every failure as this type, so that a failure read back from
    the journal looks the same as a live one.

    Args:
        message: What happened, for people. Its wording may change.
        code: What happened, for programs: one of `covey.types.ErrorCode`, or your own.
        agent: The member that failed.
    """

    def __init__(self, message: str, code: str = "FAILED", agent: str | None = None) -> None:
        super().__init__(message, code, agent)
        self.message = message
        self.code = code
        self.agent = agent

    def __str__(self) -> str:
        return f"{self.agent}: {self.message}" if self.agent else self.message


class NotDone(CoveyError):
    """Raised by a side-effecting tool that is certain it changed nothing."""


def describe(error: BaseException) -> str:
    """One storable line for any exception."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error)
    if not isinstance(error, CoveyError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text[:2000].encode(errors="backslashreplace").decode()


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a typo for."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[close[0]] if close else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that follows "no such thing": a likely typo, or else the choices."""
    known = list(choices)
    if close := nearest(str(word), known):
        return f'Did you mean "{close}"?'
    if not known:
        return "There are none."
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return f"Choose from: {', '.join(known[:20])}{more}."


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise UsageError(f'{name} cannot be "{value}". {suggest(value, known)}')


def require_number(name: str, value: object, *, least: float = 0, whole: bool = False) -> None:
    kinds = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not value >= least:
        kind = "a whole number" if whole else "a number"
        raise UsageError(f"{name} must be {kind}, {least:g} or more, but is {value!r}.")


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} must be a number of seconds above 0, but is {value!r}.")


def require_flags(owner: object, *names: str) -> None:
    """Any text counts as true, so "false" would switch the option on."""
    for name in names:
        if not isinstance(value := getattr(owner, name), bool):
            raise UsageError(f"{name} must be true or false, but is {value!r}.")


def require_names(name: str, value: object) -> tuple[str, ...]:
    """A list of strings as a tuple. A lone string is refused: it would be read letter by letter."""
    if isinstance(value, str):
        raise UsageError(f'{name} must be a list. Write ["{value}"].')
    if isinstance(value, Iterable):
        names = tuple(value)
        if all(isinstance(item, str) for item in names):
            return names
    raise UsageError(f"{name} must be a list of strings, but is {value!r}.")


def missing_extra(extra: str, feature: str) -> UsageError:
    return UsageError(
        f'{feature} needs the "{extra}" extra. In covey\'s folder, run: pip install ".[{extra}]"'
    )
