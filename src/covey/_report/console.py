"""The console's page. It holds no data: its script asks the server that sent it."""

import functools

from covey._report.page import live_page


@functools.cache
def console_page() -> tuple[str, str]:
    """The page, and the Content-Security-Policy to send with it."""
    parts = "graph", "account", "console/client", "console/requests", "console/views"
    return live_page("console", *parts)
