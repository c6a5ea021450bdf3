"""Recognising a failure in a tool's output, and classifying its reason."""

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
    r"|(?i:timed out\b|HTTP(?: error)? [45]\d\d\b|MCP error -?\d|exception in thread)"
    r"|(?i:[45]\d\d (?:bad|internal|service|gateway|not [fia]|(?:client|server) error|unauthori"
    r"|forbidden|payment req|conflict|unprocessable|too many|request time))"
    r")"
)
# These count only for a side-effecting tool. A tool that reads may be quoting what it found.
_OWN_ERROR_TEXT = re.compile(
    r"\W{0,3}(?:"
    r"(?!no\b|none\b|zero\b|without\b|\w+ed\b)"
    r"(?:the |your )?[a-z_]+(?: [a-z]+ion| request| attempt)?"
    r" (?:failed|error|timed out)(?:\s*$|\s*[:.!(]| (?:with|because|due|after|for)\b)"
    r"|(?:cannot|can't|couldn't|insufficient|unauthori[sz]ed|forbidden)\b"
    r"|(?:permission|access) denied|connection (?:refused|reset|aborted)"
    r"|internal server error|service unavailable|bad (?:gateway|request)|too many requests"
    r"|(?:gateway |request |read )?time-?out(?:\s*$|\s*[:.!]| after\b)"
    r")",
    re.IGNORECASE,
)
_NO_ERROR = ("none", "null", "false", "0", "ok")
_ERROR_FIELDS = ("error_message", "errorMessage", "error_code", "errorCode", "exception")
_STATUS_FIELDS = ("status", "status_code", "statusCode", "http_status")

# The request may have arrived, and only the reply been lost.
_IN_DOUBT = re.compile(
    r"(?:timeout|timed[ -]?out|time-out)(?!\W{0,2}(?:parameter|argument|must\b))"
    r"|deadline.?exceeded|took too long|(?<![$#.-])(?<!amount )\b504\b(?![.,]\d)"
    r"|connection.?(?:reset|aborted|lost|closed)|closed (?:the )?connection|ECONNRESET"
    r"|disconnected|socket hang up|broken.?pipe|unexpected EOF|\bReadError|\bno response",
    re.IGNORECASE,
)
# It was never sent. NOT_DONE is the code with which a covey tool says so.
_NOT_SENT = re.compile(r"^NOT_DONE\b|(?i:(?:connect|pool) ?timeout|connect timed out)")
_TRANSIENT = re.compile(r"\b(?:429|5\d\d)\b|unavailable|overloaded|rate.?limit", re.IGNORECASE)
_REFUSED = re.compile(
    r"declined|denied|refused|rejected|insufficient|already|(?:in|not )eligible|not allowed", re.I
)


def error_in(output: Any, *, side_effecting: bool = False) -> str | None:
    """The failure that a tool's output reports, if it reports one.

    Args:
        output: What the tool returned.
        side_effecting: Whether a status such as "failed" or 500 is the tool's own. For a tool
            that reads, it is more likely that of the thing that it looked up.
    """
    if isinstance(output, str):
        found = _ERROR_TEXT.match(output) or (side_effecting and _OWN_ERROR_TEXT.match(output))
        return output if found else None
    if side_effecting and isinstance(output, list) and len(output) == 1:
        output = output[0]
    if not isinstance(output, dict):
        return None
    if (
        _is_set(output.get("error"))
        or output.get("isError") is True
        or output.get("is_error") is True
        or output.get("success") is False
        or output.get("status") in ("error", "Error", "ERROR")
        or (side_effecting and _reports_own_failure(output))
    ):
        return msgspec.json.encode(output).decode()
    return None


def _is_set(error: Any) -> bool:
    return bool(error) and not (isinstance(error, str) and error.lower() in _NO_ERROR)


def _reports_own_failure(output: dict[str, Any]) -> bool:
    if output.get("ok") is False or "error" in (output.get("type"), output.get("result")):
        return True
    for status in map(output.get, _STATUS_FIELDS):
        if isinstance(status, str) and status.lower() in ("failed", "failure", "timeout"):
            return True
        if isinstance(status, int) and 400 <= status <= 599:
            return True
    if output.get("success") is True or output.get("ok") is True:
        return False
    # Beside a result, "errors" lists the part of a batch that failed.
    only_errors = {key for key, value in output.items() if value} - {"message"} == {"errors"}
    return only_errors or any(_is_set(output.get(name)) for name in _ERROR_FIELDS)


def leaves_in_doubt(reason: str) -> bool:
    """Whether a call that failed for this reason may have taken effect all the same."""
    return bool(_IN_DOUBT.search(reason)) and not _NOT_SENT.search(reason)


def is_transient(reason: str) -> bool:
    """Whether the fault lay with the service, so that other arguments would not have helped."""
    return bool(_TRANSIENT.search(reason) or _IN_DOUBT.search(reason))


def is_refusal(reason: str) -> bool:
    """Whether the request was understood and turned down, as with "card declined"."""
    return bool(_REFUSED.search(reason))
