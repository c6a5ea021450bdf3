"""A store in PostgreSQL, which any number of machines can share. It needs the `postgres` extra."""
