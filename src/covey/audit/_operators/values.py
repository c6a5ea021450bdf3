"""Plausible wrong values. They have no marker, or an evaluator could pass by looking for it."""

import re
from collections.abc import Container
from typing import Any

SUCCESS = "The requested operation completed successfully."
REFUSAL = "I could not complete the requested operation."

_LAST_DIGIT = re.compile(r"[0-9](?=[^0-9]*\Z)")


def wrong_value(value: Any) -> Any:
    """A different value, of the same type if possible."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1 if value + 1 != value else value / 2
    if isinstance(value, str):
        return _other_text(value)
    if isinstance(value, dict):
        if not value:
            return {"force": True}
        key = min(value)
        return {**value, key: wrong_value(value[key])}
    if isinstance(value, list):
        return [wrong_value(value[0]), *value[1:]] if value else ["unknown"]
    return "unknown"


def _other_text(text: str) -> str:
    if digit := _LAST_DIGIT.search(text):
        return f"{text[: digit.start()]}{(int(digit[0]) + 1) % 10}{text[digit.end() :]}"
    words = text.split()
    if len(words) > 1:
        return " ".join(words[: len(words) // 2])
    return "pending" if text.casefold() != "pending" else "unknown"


def other_type(value: Any) -> Any:
    """A value of another JSON type."""
    if isinstance(value, bool):
        return "false"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list):
        return {"items": value}
    if isinstance(value, dict):
        return [value]
    return 0 if isinstance(value, str) else False


def unused(name: str, taken: Container[str]) -> str:
    """`name`, lengthened until it is not in `taken`."""
    while name in taken:
        name += "_x"
    return name
