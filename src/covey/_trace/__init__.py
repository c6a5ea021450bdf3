"""The one record of a run: a graph of events, each naming what had to come before it."""
