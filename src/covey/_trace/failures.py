"""How a tool says that it failed when it raises nothing, and what the reason tells."""

import re
from typing import Any

import msgspec

# Only at the start of the text: further on, these words may be what the tool was asked to find.
_ERROR_TEXT = re.compile(
    r"\W{0,3}(?:"
    r"(?i:error|exception|fatal|failed|failure)(?:\s*$|\s*[:!.\]]|\s+[-\u2013\u2014(]|\s+\d{3}\b)"
    r"|(?i:error (?:code:|while|when|in|during|occurred|(?:execut|runn|call|invok|process)ing)\b)"
    r"|[\w.]*[a-z](?:Error|Exception|Timeout)(?:\s*$|[:(]|\s+-)"
    r"|(?i:an? (?:unexpected )?(?:error|exception) (?:has )?occurred|traceback \(most recent)"
    r"|(?i:(?:failed|unable) to |could not |tool_use_error>|\d+ validation errors?\b)"
    r"|(?i:(?:the )?(?:tool|request|call|operation)(?: '?[\w.-]+'?)? "
    r"(?:failed|timed out|raised|error|was denied))"
    r"|(?i:timed out\b|HTTP(?: error)? [45]\d\d\b|[45]\d\d (?:bad|internal|service|gateway|not f))"
    r")"
)
# The request may have arrived, and only the reply been lost.
_IN_DOUBT = re.compile(
    r"(?<!connect)(?<!pool)(?<!connect )(?:timeout|timed[ -]?out|time-out)"
    r"|deadline.?exceeded|\b504\b"
    r"|connection.?(?:reset|aborted|lost|closed)|ECONNRESET|disconnected|socket hang up",
    re.IGNORECASE,
)
_TRANSIENT = re.compile(r"\b(?:429|5\d\d)\b|unavailable|overloaded|rate.?limit", re.IGNORECASE)


def error_in(output: Any, *, side_effecting: bool = False) -> str | None:
    """The failure that a tool's output reports, if it reports one.

    Args:
        output: What the tool returned.
        side_effecting: Whether a status of "failed" is the tool's own. For a tool that reads, it
            is more likely that of the thing that it looked up.
    """
    if isinstance(output, str):
        return output if _ERROR_TEXT.match(output) else None
    if not isinstance(output, dict):
        return None
    status = output.get("status")
    if (
        output.get("error")
        or output.get("isError") is True
        or output.get("is_error") is True
        or output.get("success") is False
        or status in ("error", "ERROR")
        or (side_effecting and (status in ("failed", "failure") or output.get("ok") is False))
    ):
        return msgspec.json.encode(output).decode()
    return None


def leaves_in_doubt(reason: str) -> bool:
    """Whether a call that failed for this reason may have taken effect all the same."""
    return bool(_IN_DOUBT.search(reason))


def is_transient(reason: str) -> bool:
    """Whether the fault lay with the service, so that other arguments would not have helped."""
    return bool(_TRANSIENT.search(reason)) or leaves_in_doubt(reason)
