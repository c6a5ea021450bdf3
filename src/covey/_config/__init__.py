"""Group files: TOML in, `Group` out."""
