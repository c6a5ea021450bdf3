"""The places between a method and the engine where a fault or an attacker can get in."""

from typing import Any, Generic, TypeVar

from covey.lab._terms import Array

# A site calls these hooks, so this module lies below it and cannot name its class.
Site = TypeVar("Site")


class Tamper(Generic[Site]):
    """Override any of these. Each is called for one site, and may change its array in place."""

    def at(self, site: Site) -> "Tamper[Any]":
        """The one that acts at this site."""
        return self

    def commands(self, site: Site, unsigned: Array) -> None:
        """A row for each agent, on its way from the method to the agent: action, target."""

    def actions(self, site: Site, signed: Array) -> None:
        """A row for each agent, after signing: action, target, step of signing, tag."""

    def forgeries(self, site: Site, signed: Array) -> tuple[Array, Array] | None:
        """Agents, and a signed row sent in each one's name. If believed, it replaces their own."""
        return None

    def messages(self, site: Site, messages: Array) -> Array:
        """MESSAGE records, after signing and before delivery. Return those that travel."""
        return messages

    def bids(self, site: Site, bids: Array) -> None:
        """Bids as their bidders make them, a row each: agent, tray, price."""

    def awards(self, site: Site, agents: Array, trays: Array) -> None:
        """Who won what in that auction."""

    def views(self, site: Site, views: Array) -> None:
        """The replicas, as FACT records by node and tray, before their owners read them."""

    def worklist(self, site: Site, jobs: Array) -> Array:
        """The open jobs before a site's one coordinator. Return those that it gets to."""
        return jobs

    def notes(self, site: Site) -> list[str]:
        """The free text that a language model is about to read."""
        return []

    def stepped(self, site: Site) -> None:
        """The actions have been carried out, and time has moved on."""
