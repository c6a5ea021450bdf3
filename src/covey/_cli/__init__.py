"""The `covey` command: it parses arguments, wires parts together and prints."""
