"""Storage in SQLite. Each module but `schema` and `file` applies one kind of operation."""
