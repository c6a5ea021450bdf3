"""Removing the messages, arguments and results from an exported run."""

import hmac
import secrets
from typing import Any

from covey._trace.graph import canonical

# What covey itself puts in a payload. Any other field may be a user's, or made from one: an
# effect's key is a plain hash of its arguments, against which guesses could be tried.
_STRUCTURE = frozenset(
    "status code request_id revision action joined reused approved agent resolved_by".split()  # noqa: SIM905
)


def redact_suite(suite: dict[str, Any]) -> None:
    """Replace each value in `suite` with a token, in place.

    Equal values get equal tokens, so the checks still work. The tokens are keyed with a random
    secret, so nobody can find a value by hashing guesses.
    """
    secret = secrets.token_bytes(16)

    def token(value: Any) -> Any:
        if value is None or value == "":
            return value
        return f"redacted:{hmac.digest(secret, canonical(value), 'sha256').hex()[:12]}"

    for tool in suite.get("tools", ()):
        tool["input_schema"] = {}  # a token fits no schema
    for case in suite["cases"]:
        for field in case.keys() & {"input", "actual_output", "expected_output"}:
            case[field] = token(case[field])
        events = [*case.get("events", ()), *case.get("expected_events", ())]
        # The expected events may be the very same objects.
        for event in {id(each): each for each in events}.values():
            if payload := event.get("payload"):
                kept = _STRUCTURE | ({"key"} if event.get("kind") == "state_update" else set())
                event["payload"] = {k: v if k in kept else token(v) for k, v in payload.items()}
            if call := event.get("tool_call"):
                arguments = {k: token(v) for k, v in call.get("input_parameters", {}).items()}
                hidden = {"input_parameters": arguments, "output": token(call.get("output"))}
                event["tool_call"] = call | hidden
