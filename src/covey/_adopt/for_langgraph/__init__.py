"""Adopting a compiled LangGraph graph: a copy of it has covey's models and covey's tools."""

from covey._adopt.for_langgraph.graph import LangGraph

adapt = LangGraph
