"""Methods that learn: within an episode, by evolution, and by reinforcement."""
