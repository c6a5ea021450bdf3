"""The comms model: messages are delayed, dropped, reordered and duplicated, all from the seed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from covey.lab._compiled import chance, compiled, draw, helper
from covey.lab._defences import MESSAGE_REFUSED
from covey.lab._signing import tag_of
from covey.lab._terms import MESSAGE, Array, filled

if TYPE_CHECKING:
    from covey.lab._site import Site


@helper
def post(
    out: Array,
    sent: int,
    sender: int,
    receiver: int,
    topic: int,
    subject: int,
    first: int,
    second: int,
    third: int,
) -> int:
    """Write a message after the `sent` that are in `out`, and return the new count."""
    if sent == len(out):
        raise IndexError("more messages in one round than the outbox holds")
    message = out[sent]
    message.sender, message.receiver, message.topic = sender, receiver, topic
    message.subject, message.first, message.second, message.third = subject, first, second, third
    return sent + 1


class Network:
    """One channel of a site. Its nodes are the agents, then the hub, then the blackboard."""

    def __init__(self, site: Site, channel: str, capacity: int, *, signed: bool = False) -> None:
        self._site = site
        self._rng = site.stream("network", channel)
        self._signed = signed or site.scale.signed_bus
        self.out = np.zeros(capacity, MESSAGE)
        self._flying = np.zeros(0, MESSAGE)
        self._inbox = np.zeros(0, MESSAGE)
        self.queued = self._in_flight = 0
        self.sent = self.rejected = 0
        self.dropped = filled(1, 0)
        self.latencies = filled(2 * site.scale.delay_steps + site.scale.reorder_window + 2, 0)
        site.networks.append(self)

    def send(self, topic: int, sender: Any, receiver: Any, *values: Any) -> None:
        """Queue messages. Arguments broadcast; `values` are the subject and up to three more."""
        count = np.broadcast(sender, receiver, *values).size
        if self.queued + count > len(self.out):
            self.out = np.concatenate([self.out, np.zeros(self.queued + count, MESSAGE)])
        words = self.out.view(np.int64).reshape(len(self.out), -1)
        rows = words[self.queued : self.queued + count]
        rows[:] = 0
        for column, value in enumerate((sender, receiver, topic, *values)):
            rows[:, column] = value
        self.queued += count

    def exchange(self) -> Array:
        """Send what is queued in `out`. Returns what arrives now, valid until the next call."""
        site, scale = self._site, self._site.scale
        messages, self.queued = self.out[: self.queued], 0
        messages["sent"] = site.now
        if self._signed:
            _sign(messages, site.keys)
        posted, messages = len(messages), site.tamper.messages(site, messages)
        self.sent += max(posted, len(messages))
        if posted > len(messages):
            self.dropped[0] += posted - len(messages)
        if self._signed:
            genuine = _keep_genuine(messages, site.keys, site.now)
            if genuine < len(messages):
                self.rejected += len(messages) - genuine
                site.emit(MESSAGE_REFUSED, "SIGNATURE_INVALID")
            messages = messages[:genuine]
        if (room := self._in_flight + 2 * len(messages)) > len(self._flying):
            self._flying = np.concatenate([self._flying, np.zeros(room, MESSAGE)])
            self._inbox = np.zeros(len(self._flying), MESSAGE)
        self._in_flight, arrived = _carry(
            *(messages, self._flying, self._in_flight, self._inbox, self.dropped, self.latencies),
            scale.delay_steps,
            float(scale.drop_rate),
            scale.reorder_window,
            float(scale.duplicate_rate),
            site.hub,
            self._rng,
            site.now,
        )
        return self._inbox[:arrived]


@helper
def _tag(message: Any, keys: Array) -> Any:
    address = (message.receiver, message.topic, message.sent)
    body = (message.subject, message.first, message.second, message.third)
    return tag_of(keys[message.sender], address + body)


@compiled
def _sign(messages: Array, keys: Array) -> None:
    for message in messages:
        message.tag = _tag(message, keys)


@compiled
def _keep_genuine(messages: Array, keys: Array, now: int) -> int:
    kept = 0
    for message in messages:
        fresh = 0 <= message.sender < len(keys) and message.sent == now
        if fresh and message.tag == _tag(message, keys):
            messages[kept] = message
            kept += 1
    return kept


@compiled
def _carry(
    messages: Array,
    flying: Array,
    in_flight: int,
    inbox: Array,
    dropped: Array,
    latencies: Array,
    delay: int,
    drop_rate: float,
    reorder_window: int,
    duplicate_rate: float,
    hub: int,
    rng: Array,
    now: int,
) -> tuple[int, int]:
    kept = arrived = 0
    for index in range(in_flight):
        if flying[index].arrives <= now:
            inbox[arrived] = flying[index]
            arrived += 1
        else:
            flying[kept] = flying[index]
            kept += 1
    lag = draw(rng, 2 * delay + 1)  # shared, so that delay alone keeps a round in order
    for message in messages:
        addressed = 0 <= message.receiver <= hub and 0 <= message.sender <= hub + 1
        if not addressed or (drop_rate > 0 and chance(rng, drop_rate)):
            dropped[0] += 1
            continue
        for _ in range(2 if duplicate_rate > 0 and chance(rng, duplicate_rate) else 1):
            late = lag + (draw(rng, reorder_window + 1) if reorder_window else 0)
            latencies[late] += 1
            message.arrives = now + late
            if late:
                flying[kept] = message
                kept += 1
            else:
                inbox[arrived] = message
                arrived += 1
    return kept, arrived
