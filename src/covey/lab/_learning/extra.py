"""PPO needs the marl extra, and nothing else in the lab does."""

from importlib.util import find_spec

from covey._errors import UsageError, missing_extra
from covey.lab._policy import Policy


def lacking_marl() -> UsageError | None:
    """The error to raise if Stable-Baselines3 is not installed."""
    return None if find_spec("stable_baselines3") else missing_extra("marl", "marl_ppo")


def lacking_extra(method_id: str, policy: Policy) -> UsageError | None:
    """The error to raise if this method needs an extra that is not installed."""
    entry = policy.entry(method_id)
    return lacking_marl() if entry and entry.planner == policy.methods["marl_ppo"].planner else None
