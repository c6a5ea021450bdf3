"""The group behind `covey notebook`, which `covey runs` also needs, to resume its runs."""

from pathlib import Path

from covey._agents.model import Model
from covey._config.models import Override, make_model, model_table
from covey._config.patterns import make_limits
from covey._config.table import Table
from covey._runtime import Group

# Stands for the model until --model takes its place.
NO_MODEL = "ollama:(none)"
_ROLES = ("planner", "worker", "reflector")


def configured_group(config: Path | None, override: Override) -> Group:
    """Make the notebook's group.

    Args:
        config: The covey.toml whose model and limits it takes, if there is one.
        override: --model and --base-url, which the caller applies afterwards.

    Returns:
        The group, with no store.

    Raises:
        UsageError: The file is wrong, or the "notebook" extra is not installed.
    """
    from covey.notebook._analyse import LIMITS, make_group

    top = Table.read(config) if config else Table({}, Path())
    table = model_table(top, top.data.get("model"), None)
    if table and override.model and table.data.get("provider") == "scripted":
        table = None  # its replies are for other agents, and --model takes its place
    models = {role: make_model(table, role) if table else Model(NO_MODEL) for role in _ROLES}
    defaults = Table({"limits": {"max_turns": LIMITS.max_turns}}, top.file)
    return make_group(models, {}, make_limits(defaults, top) or LIMITS, None)
