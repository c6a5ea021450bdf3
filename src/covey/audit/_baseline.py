"""What an earlier audit accepted, and the survivors that a person has waived."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from covey._errors import UsageError
from covey._files import write_atomically
from covey.audit._json import pretty, read_as
from covey.audit._report import Mutation, Regressions, Report, Status


class Baseline(msgspec.Struct, forbid_unknown_fields=True):
    """The baseline file: hashes of tools and agents, and each mutant's status by its key."""

    schema_version: Literal["1.0"]
    tools: dict[str, str] = {}
    agents: dict[str, str] = {}
    mutations: dict[str, Status] = {}
    accepted_from: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path | None) -> "Baseline":
        """The baseline at `path`, or an empty one if there is none.

        Raises:
            UsageError: The file is not a baseline.
        """
        return read_as(path, cls, "a baseline") if path and path.exists() else cls("1.0")

    def rekeyed(self, keys: Mapping[str, str]) -> "Baseline":
        """A copy with mutant ids replaced by stable ids. `keys` maps one to the other."""
        mutations = {keys.get(name, name): status for name, status in self.mutations.items()}
        return msgspec.structs.replace(self, mutations=mutations)

    def compared(self, mutations: list[Mutation], gone: Collection[str]) -> Regressions:
        """How `mutations` differ from what was accepted. `gone` are no longer in the suite."""
        known = [(was, m) for m in mutations if (was := self.mutations.get(m.key))]
        return Regressions(
            regressed=sorted(
                now.mutant_id
                for was, now in known
                if was == "killed" and (now.missed or now.status == "error")
            ),
            improved=sorted(now.mutant_id for was, now in known if was != "killed" == now.status),
            new=sorted(now.mutant_id for now in mutations if now.key not in self.mutations),
            removed=sorted(gone),
        )

    def replace_with(self, report: Report, path: Path) -> None:
        """Write `report` as the new baseline, keeping entries that it did not cover."""
        removed = set(report.regressions.removed)
        statuses = {name: status for name, status in self.mutations.items() if name not in removed}
        tried = {mutation.key: mutation.status for mutation in report.mutations}
        # A new digest would tell --changed-tools-only that the untried mutants are up to date.
        tools = self.tools if statuses.keys() - tried.keys() else report.tools.schema_digests
        statuses |= tried
        agents = report.agents.schema_digests if report.agents else {}
        statuses = dict(sorted(statuses.items()))
        new = Baseline("1.0", tools, agents, statuses, report.provenance)
        write_atomically(path, pretty(new))


class Waivers:
    """Reasons by mutant id. A `*` in an id stands for any text."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        for pattern, reason in reasons.items():
            if not isinstance(reason, str) or not reason.strip():
                raise UsageError(f'The waiver of "{pattern}" needs a reason.')
        self._reasons = reasons
        self._patterns = {
            pattern: re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
            for pattern in reasons
            if "*" in pattern
        }
        self.unused = dict.fromkeys(reasons)

    def reason_for(self, *ids: str) -> str | None:
        """The reason for which the mutant that has these ids is waived, if it is."""
        found = [name for name in ids if name in self._reasons]
        found += [
            text for text, pattern in self._patterns.items() if any(map(pattern.fullmatch, ids))
        ]
        for pattern in found:
            self.unused.pop(pattern, None)
        return self._reasons[found[0]] if found else None


def read_waivers(path: Path) -> dict[str, str]:
    """The reasons in a waivers file, by mutant id.

    Raises:
        UsageError: The file is not such an object.
    """
    return read_as(path, dict[str, str], "an object of reasons by mutant id")
