"""A benchmark of coordination methods, on a hospital lab's fleet. See docs/lab.md."""

from importlib.util import find_spec as _find_spec

from covey._errors import missing_extra as _missing_extra

if not all(map(_find_spec, ("numba", "pettingzoo", "scipy"))):
    raise _missing_extra("lab", "The lab")

from covey.lab._benchmark import run_benchmark
from covey.lab._contract import (
    CoordinationDecision,
    CoordinationMethod,
    Decision,
    KernelContext,
    compose_kernel,
)
from covey.lab._env import LabEnv
from covey.lab._factory import make_coordination_method
from covey.lab._policy import load_policy
from covey.lab._study.running import run_study
from covey.lab._study.summary import summarize_results

__all__ = [
    "CoordinationDecision",
    "CoordinationMethod",
    "Decision",
    "KernelContext",
    "LabEnv",
    "compose_kernel",
    "load_policy",
    "make_coordination_method",
    "run_benchmark",
    "run_study",
    "summarize_results",
]
