"""The [serve] table of a covey.toml."""

import dataclasses

from covey._config.table import Table


@dataclasses.dataclass(frozen=True)
class ServeSettings:
    """`auth` is "module:name". So is `on_wait`, unless it is a URL. Only a server imports them."""

    auth: str | None = None
    on_wait: str | None = None
    origins: tuple[str, ...] = ()


def serve_settings(top: Table) -> ServeSettings:
    if "serve" not in top:
        return ServeSettings()
    table = top.table("serve")
    table.allow(["auth", "on_wait", "origins"])
    auth, on_wait = (table.text(key) if key in table else None for key in ("auth", "on_wait"))
    return ServeSettings(auth, on_wait, tuple(table.texts("origins")))
