"""An agent's `context` table: its window, and Pattern's ways to compress what leaves it."""

from typing import NamedTuple

from covey._config.table import NOT_USED, Table
from covey._errors import suggest

_BY_AGE = "is not used by covey, which keeps the latest messages"
# For each strategy: the keys that add up to its window, and those that covey has no use for.
_STRATEGIES = {
    "truncate": (["keep_recent"], {}),
    "recursive_summarization": (
        [],
        {
            "chunk_size": "is not used by covey, which summarizes half of the window at a time",
            "summarization_prompt": NOT_USED,
        },
    ),
    "importance_based": (["keep_recent", "keep_important"], {}),
    "time_decay": (["min_keep_recent"], {"compress_after_hours": _BY_AGE}),
}


class ContextOptions(NamedTuple):
    max_messages: int | None = None
    # `True` for the agent's own model, or the name of another.
    summarize: bool | str = False


def read_context(table: Table) -> ContextOptions:
    known = ["max_messages", "compression_strategy"]
    table.allow(known, {key: NOT_USED for key in table.data if key not in known})
    window = table.get("max_messages", int, 0) if "max_messages" in table else None
    if "compression_strategy" not in table:
        return ContextOptions(window)
    strategy = table.table("compression_strategy")
    given = strategy.text("type")
    letters = "".join(filter(str.isalpha, given.lower()))
    kind = next((name for name in _STRATEGIES if name.replace("_", "") == letters), None)
    if kind is None:
        raise strategy.error(f'no type "{given}". {suggest(given, _STRATEGIES)}')
    counts, unused = _STRATEGIES[kind]
    if kind == "recursive_summarization":
        strategy.allow(["type", "summarization_model"], unused)
        return ContextOptions(window, strategy.get("summarization_model", str, "") or True)
    strategy.allow(["type", *counts], unused)
    if "keep_important" in strategy:
        strategy.warn('"keep_important" only widens the window: covey keeps the latest messages.')
    # A cut keeps half of the window, and these say how much is kept.
    return ContextOptions(window or 2 * sum(strategy.get(key, int, 0) for key in counts) or None)
