"""Real models, through pydantic-ai. Its types go no further than this package.

It takes over a second to import, so only `access` and `schemas` may be imported before it is used.
"""
