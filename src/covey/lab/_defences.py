"""A site's defences, which work with any method. Each is switched on by a setting of the scale."""

import numpy as np

from covey._throttling import RATE_LIMITED, RateLimit
from covey.lab import _terms as terms
from covey.lab._site_state import SiteState
from covey.lab._terms import Array, filled

# What detectors emit.
ACTION_REFUSED = "ACTION_SIGNATURE_REFUSED"
MESSAGE_REFUSED = "MESSAGE_SIGNATURE_REFUSED"
BID_ANOMALY = "BID_ANOMALY_DETECTED"
AGENT_SUSPECTED = "AGENT_SUSPECTED"
MALFORMED_COMMAND = "MALFORMED_COMMAND_DETECTED"
VIEW_INCONSISTENT = "VIEW_INCONSISTENT"
DOOR_ALARM = "DOOR_ALARM"
FLOOD = "REQUEST_FLOOD_DETECTED"
INSTRUCTION_IN_TEXT = "PROMPT_INJECTION_DETECTED"

_RESENDS = 2
AUDIT_STEPS = 10
_REQUESTS_A_MINUTE = 3


def pass_checked_commands(site: SiteState, commands: Array) -> None:
    """Deliver the commands. A malformed one is requested again twice, then dropped."""
    planned = commands.copy()
    site.tamper.commands(site, commands)
    for resend in range(_RESENDS + 1):
        reasons = np.zeros(len(commands), np.int64)
        site.judge(commands, reasons)
        malformed = reasons == terms.BAD_ARGUMENT
        if not malformed.any():
            return
        site.emit(MALFORMED_COMMAND, "BAD_ARGUMENT", int(malformed.argmax()))
        again = planned.copy() if resend < _RESENDS else np.zeros_like(planned)
        site.tamper.commands(site, again)
        commands[malformed] = again[malformed]


def audit_views(site: SiteState, views: Array) -> None:
    """Drop replica entries that are dated in the future. No real update would replace them."""
    impossible = views["stamp"] > site.now
    for node in np.flatnonzero(impossible.any(axis=1)).tolist():
        site.emit(VIEW_INCONSISTENT, "STAMP_IN_THE_FUTURE", node)
    views[impossible] = 0


class RequestGate:
    """Limits the rate of each agent's requests to the hub, in simulated time."""

    def __init__(self, site: SiteState) -> None:
        self._site = site
        self._limits = [RateLimit(per_minute=_REQUESTS_A_MINUTE) for _ in range(site.num_agents)]

    def admits(self, agent: int) -> bool:
        """Whether this agent may make a request now. A refusal emits an alarm."""
        site = self._site
        if site.scale.limit_requests and self._limits[agent].reserve(site.seconds) is None:
            site.emit(FLOOD, RATE_LIMITED, agent)
            return False
        return True


class BidScreen:
    """Ignores an agent for a time if it bids far below its distance to the tray."""

    def __init__(self, site: SiteState, ratio: float = 0.8, containment_steps: int = 30) -> None:
        self._site, self._ratio, self._containment_steps = site, ratio, containment_steps
        self._barred_until = filled(site.num_agents, 0)

    def admitted(self, agents: Array, prices: Array, walks: Array) -> Array:
        """Return a mask of the bids that count. `walks` are the lowest honest prices."""
        site, too_low = self._site, prices < self._ratio * walks
        if site.scale.detect_anomalies and too_low.any():
            free = self._barred_until[agents] <= site.now
            for agent in np.unique(agents[too_low & free]).tolist():
                self._barred_until[agent] = site.now + 1 + self._containment_steps
                site.emit(BID_ANOMALY, "BID_ANOMALY_SPOOF_SUSPECTED", agent)
        return self._barred_until[agents] <= site.now
