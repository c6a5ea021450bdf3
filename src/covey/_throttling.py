"""The circuit breaker and the rate limit. Both are pure functions of the times they are given."""

import math

CIRCUIT_BREAKER_OPEN = "CIRCUIT_BREAKER_OPEN"
RATE_LIMITED = "RATE_LIMITED"


class CircuitBreaker:
    """Opens after `failures` in a row. Each `cooldown` after that, it lets one trial through."""

    def __init__(self, *, failures: int, cooldown: float) -> None:
        self._limit = failures
        self._cooldown = cooldown
        self._failures = 0
        self._open_until = -math.inf

    def allows(self, now: float) -> bool:
        if self._failures < self._limit:
            return True
        if now < self._open_until:
            return False
        self._open_until = now + self._cooldown
        return True

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, now: float) -> None:
        self._failures += 1
        self._open_until = now + self._cooldown


class RateLimit:
    """Spaces requests evenly at `per_minute`, after an opening `burst`."""

    def __init__(self, *, per_minute: float, burst: int = 1) -> None:
        self._interval = 60 / per_minute
        self._head_start = (burst - 1) * self._interval
        self._next = -math.inf

    def reserve(self, now: float, *, max_wait: float = 0) -> float | None:
        """Book a request and return how long it must wait, or `None` if that is too long."""
        due = max(self._next, now)
        wait = max(0.0, due - self._head_start - now)
        if wait > max_wait:
            return None
        self._next = due + self._interval
        return wait
