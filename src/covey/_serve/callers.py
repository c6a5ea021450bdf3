"""Who makes a request, and which names in the store are theirs.

The name of a caller's run or conversation begins with "@", the caller's name and ":". That prefix
is the only record of who owns it, so no two callers can use or ask about the same name.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from covey._errors import UsageError
from covey._runtime import RunRequest

_LONGEST_NAME = 200
_PREFIX = re.compile("@([^:]+):")


@dataclasses.dataclass(frozen=True)
class Caller:
    """A user whom an `auth` function has authenticated.

    Args:
        name: The same at every request, and never given to anyone else: a customer's id, say.
        facts: The trusted facts of each run that they start. No request can change them.
        operator: Whether they may see every run, approve calls and settle doubts.

    Raises:
        UsageError: The name is not text of 1 to 200 characters, or the facts are not plain data.

    Examples:
        >>> from covey.serve import Caller
        >>> Caller("cust-7", facts={"customer": "7"}).operator
        False
    """

    name: str
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    operator: bool = False

    def __post_init__(self) -> None:
        name: object = self.name
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UsageError(f"A Caller's name must be a line of text, not {name!r:.80}.")
        if len(name) > _LONGEST_NAME:
            raise UsageError(f"A Caller's name has at most {_LONGEST_NAME} characters. Hash it.")
        if type(self.operator) is not bool:  # "false" would be true
            raise UsageError(f"operator must be True or False, not {self.operator!r:.80}.")
        request = RunRequest(facts=self.facts or {})
        request.check()
        object.__setattr__(self, "facts", request.facts)


# Whoever has COVEY_TOKEN, or reaches a server on loopback that has none. Compare it with `is`.
ANONYMOUS_OPERATOR = Caller("operator", operator=True)
# On a route that is open to anyone. No `auth` function is asked, and the route reads no run.
NOBODY = Caller("nobody")


def prefix_of(caller: Caller) -> str:
    """An operator has none, and so names any run in full."""
    # Unlike percent-encoding, this is not undone on its way through a URL.
    escaped = caller.name.replace("~", "~~").replace(":", "~-")
    return "" if caller.operator else f"@{escaped}:"


def owner_of(run_id: str) -> str | None:
    """The name of the caller whose run this is, if it is a caller's."""
    found = _PREFIX.match(run_id)
    return found and re.sub("~(.)", lambda mark: mark[1].replace("-", ":"), found[1])
