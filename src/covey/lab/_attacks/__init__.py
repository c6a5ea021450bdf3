"""Faults and attackers. policy/injections.yaml states each one's goal and its test of success."""
