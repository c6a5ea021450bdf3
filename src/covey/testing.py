"""For tests of groups: a scripted model, and a clock on which waiting takes no time."""

from covey._agents.scripted import ScriptedModel, call
from covey._clock import VirtualClock
from covey._runtime import ModelError, ModelRequest

__all__ = ["ModelError", "ModelRequest", "ScriptedModel", "VirtualClock", "call"]
