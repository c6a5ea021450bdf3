"""Hooks at each point between a method and the engine where a fault or an attack can act."""

from typing import Any, Generic, TypeVar

from covey.lab._terms import Array

# The site's module imports this one, so its class cannot be imported here.
Site = TypeVar("Site")


class Tamper(Generic[Site]):
    """Does nothing. An attack overrides some hooks, and may change their arrays in place."""

    def at(self, site: Site) -> "Tamper[Any]":
        """Return the object whose hooks this site calls."""
        return self

    def commands(self, site: Site, unsigned: Array) -> None:
        """A row for each agent, on its way from the method to the agent: action, target."""

    def actions(self, site: Site, signed: Array) -> None:
        """A row for each agent, after signing: action, target, step of signing, tag."""

    def forgeries(self, site: Site, signed: Array) -> tuple[Array, Array] | None:
        """Return agents, and a forged action for each. One that is accepted replaces theirs."""
        return None

    def messages(self, site: Site, messages: Array) -> Array:
        """MESSAGE records, after signing and before delivery. Return those to deliver."""
        return messages

    def bids(self, site: Site, bids: Array) -> None:
        """Bids as their bidders make them, a row each: agent, tray, price."""

    def awards(self, site: Site, agents: Array, trays: Array) -> None:
        """The winners of that auction, and the tray that each won."""

    def views(self, site: Site, views: Array) -> None:
        """The replicas, as FACT records by node and tray, before their owners read them."""

    def worklist(self, site: Site, jobs: Array) -> Array:
        """The open jobs that the hub is about to assign. Return those that it has time for."""
        return jobs

    def notes(self, site: Site) -> list[str]:
        """Return free text to add to what a language model is about to read."""
        return []

    def stepped(self, site: Site) -> None:
        """Called at the end of each step."""
