"""The simulated network. It delays, drops, reorders and duplicates messages, by the seed."""

import math
from typing import Any

import numpy as np

from covey.lab._compiled import compiled, draw, helper
from covey.lab._defences import MESSAGE_REFUSED
from covey.lab._signing import tag_of
from covey.lab._site_state import SiteState
from covey.lab._tamper import Tamper
from covey.lab._terms import MESSAGE, Array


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
    """Write a message at index `sent` of `out`, and return the new number of messages."""
    if sent == len(out):
        raise IndexError("more messages in one round than the outbox holds")
    message = out[sent]
    message.sender, message.receiver, message.topic = sender, receiver, topic
    message.subject, message.first, message.second, message.third = subject, first, second, third
    return sent + 1


class Network:
    """One channel of a site. Its nodes are the agents, then the hub, then the blackboard."""

    def __init__(
        self, site: SiteState, channel: str, capacity: int, *, signed: bool = False
    ) -> None:
        self._site = site
        self._rng = site.stream("network", channel)
        self._signed = signed or site.scale.signed_bus
        self.out, self._spare = np.zeros((2, capacity), MESSAGE)
        self._flying = np.zeros(0, MESSAGE)
        self._inbox = np.zeros(0, MESSAGE)
        self.queued = self._in_flight = 0
        scale = site.scale
        # The faults, in the order that `_carry` reads them. Chances are out of 2**30.
        chances = (math.ceil(rate * (1 << 30)) for rate in (scale.drop_rate, scale.duplicate_rate))
        self._faults = np.array([scale.delay_steps, scale.reorder_window, *chances, site.hub])
        self._is_perfect = not (self._signed or self._faults[:4].any())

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
        site, posted = self._site, self.queued
        if not (posted or self._in_flight):
            return self._inbox[:0]
        counts, messages, self.queued = site.messages, self.out[:posted], 0
        if self._is_perfect and type(site.tamper) is Tamper:
            return self._deliver_at_once(messages)
        if self._signed:
            _sign(messages, site.keys, site.now)
        messages = site.tamper.messages(site, messages)
        travelling = len(messages)
        counts.sent += max(posted, travelling)
        counts.dropped += max(posted - travelling, 0)
        if self._signed and (genuine := _keep_genuine(messages, site.keys, site.now)) < travelling:
            counts.rejected += travelling - genuine
            site.emit(MESSAGE_REFUSED, "SIGNATURE_INVALID")
            messages = messages[:genuine]
        if (room := self._in_flight + 2 * travelling) > len(self._flying):
            self._flying = np.concatenate([self._flying, np.zeros(room, MESSAGE)])
            self._inbox = np.zeros(len(self._flying), MESSAGE)
        self._in_flight, arrived, dropped = _carry(
            messages,
            self._flying,
            self._in_flight,
            self._inbox,
            counts.latencies,
            self._faults,
            self._rng,
            site.now,
        )
        counts.dropped += dropped
        if site.suspected and arrived:
            self._clear_suspects(self._inbox[:arrived])
        return self._inbox[:arrived]

    def _clear_suspects(self, inbox: Array) -> None:
        """Stop suspecting an agent as soon as any message from it reaches the hub."""
        site = self._site
        heard = set(inbox["sender"][inbox["receiver"] == site.hub].tolist()).intersection(
            site.suspected
        )
        site.suspected = [agent for agent in site.suspected if agent not in heard]
        site.heard_again |= heard

    def _deliver_at_once(self, messages: Array) -> Array:
        """Deliver at once on a perfect network. Two outboxes alternate, which avoids a copy."""
        counts = self._site.messages
        counts.sent += len(messages)
        counts.latencies[0] += len(messages)
        self.out, self._spare = self._spare, self.out
        messages["sent"] = self._site.now
        return messages


@helper
def _tag(message: Any, keys: Array) -> Any:
    address = (message.receiver, message.topic, message.sent)
    body = (message.subject, message.first, message.second, message.third)
    return tag_of(keys[message.sender], address + body)


@compiled
def _sign(messages: Array, keys: Array, now: int) -> None:
    for message in messages:
        message.sent = now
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
    latencies: Array,
    faults: Array,
    rng: Array,
    now: int,
) -> tuple[int, int, int]:
    """Returns how many messages are still in flight, have arrived, and were dropped."""
    reorder_window, drops, duplicates, hub = faults[1], faults[2], faults[3], faults[4]
    kept = arrived = dropped = 0
    for index in range(in_flight):
        if flying[index].arrives <= now:
            inbox[arrived] = flying[index]
            arrived += 1
        else:
            flying[kept] = flying[index]
            kept += 1
    lag = draw(rng, 2 * faults[0] + 1)  # one for the round, so that delay alone keeps its order
    for message in messages:
        addressed = 0 <= message.receiver <= hub and 0 <= message.sender <= hub + 1
        if not addressed or (drops and draw(rng, 1 << 30) < drops):
            dropped += 1
            continue
        for _ in range(2 if duplicates and draw(rng, 1 << 30) < duplicates else 1):
            late = lag + (draw(rng, reorder_window + 1) if reorder_window else 0)
            latencies[late] += 1
            message.sent, message.arrives = now, now + late
            if late:
                flying[kept] = message
                kept += 1
            else:
                inbox[arrived] = message
                arrived += 1
    return kept, arrived, dropped
