"""One module for each command, with a `register(app)`. Heavy imports go inside the functions."""
