"""Groups of agents that survive hangs, loops and crashes."""

import importlib
import logging
from types import ModuleType
from typing import TYPE_CHECKING

from covey._adopt.member import adopt
from covey._agents.function import agent
from covey._agents.llm import Agent
from covey._agents.mcp.server import MCPServer
from covey._agents.model import Model
from covey._agents.model import as_model as _as_model
from covey._agents.remote import Remote
from covey._checks.contract import Contract
from covey._config.project import load
from covey._errors import CoveyError, Failure, NotDone, UsageError
from covey._patterns.contract_net import ContractNet
from covey._patterns.dynamic import Dynamic
from covey._patterns.handoff import Handoff
from covey._patterns.pipeline import Pipeline
from covey._patterns.role_ports.pattern import RolePorts
from covey._patterns.round_robin import RoundRobin
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._patterns.sleeptime.watcher import timer_of as _timer_of
from covey._patterns.supervisor import Supervisor
from covey._patterns.voting import Voting
from covey._runtime import Context, File, Group, Limits, Member, Memory, Response, Result, tool
from covey._runtime import extensions as _extensions
from covey._temporal import service_at as _temporal_service
from covey._trace.graph import Trace

__all__ = [
    "Agent",
    "Context",
    "Contract",
    "ContractNet",
    "CoveyError",
    "Dynamic",
    "Failure",
    "File",
    "Group",
    "Handoff",
    "Limits",
    "MCPServer",
    "Member",
    "Memory",
    "Model",
    "NotDone",
    "Pipeline",
    "Remote",
    "Response",
    "Result",
    "RolePorts",
    "RoundRobin",
    "Sleeptime",
    "Supervisor",
    "Trace",
    "UsageError",
    "Voting",
    "adopt",
    "agent",
    "load",
    "tool",
]

_extensions.as_model = _as_model
_extensions.temporal_service = _temporal_service
_extensions.timer_of = _timer_of

logging.getLogger("covey").addHandler(logging.NullHandler())

_SUBMODULES = ("audit", "events", "lab", "liveness", "notebook", "serve", "sim", "testing", "types")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Public submodules load at first use, so that `import covey` stays quick."""
        if name in _SUBMODULES:
            return importlib.import_module(f"covey.{name}")
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
