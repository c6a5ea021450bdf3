"""Self-contained HTML pages. Python gathers the data, and the scripts in `assets` draw it."""
