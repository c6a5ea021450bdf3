"""The rules that judge a run from its trace: contracts, and the built-in checks."""
