"""The built-in patterns. Each uses only what a user's own pattern can: the public `Context`."""
