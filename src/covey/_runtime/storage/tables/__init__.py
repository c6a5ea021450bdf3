"""Each operation as SQL that both SQLite and PostgreSQL accept."""
