"""The places between a method and the engine where a fault or an attacker can get in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from covey.lab._terms import Array

if TYPE_CHECKING:
    from covey.lab._site import Site


class Tamper:
    """Override any of these. Each is called for one site, and may change its array in place."""

    def actions(self, site: Site, signed: Array) -> None:
        """A row for each agent, after signing: action, target, step of signing, tag."""

    def messages(self, site: Site, messages: Array) -> Array:
        """MESSAGE records, after signing and before delivery. Return those that travel."""
        return messages

    def bids(self, site: Site, bids: Array) -> None:
        """The kernel auction's sealed bids, a row each: agent, tray, price."""

    def views(self, site: Site, views: Array) -> None:
        """The replicas, as FACT records by node and tray, before their owners read them."""
