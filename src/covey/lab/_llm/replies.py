"""The types of the model's structured replies."""

from dataclasses import dataclass


@dataclass
class Assignment:
    agent: str
    tray: str


@dataclass
class Plan:
    assignments: list[Assignment]


@dataclass
class Choice:
    option: int


@dataclass
class Bid:
    tray: str
    price: int


@dataclass
class Bids:
    bids: list[Bid]


@dataclass
class Screening:
    suspicious: bool
