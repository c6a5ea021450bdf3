"""The kinds of agent, and the models and tool servers that they use."""
