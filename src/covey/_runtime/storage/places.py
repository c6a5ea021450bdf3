"""Where a store is: a SQLite file, or a PostgreSQL database."""

import dataclasses
import os
import re
from pathlib import Path

from covey._errors import UsageError

_URL = re.compile(r"([a-z][\w+.-]*)://", re.IGNORECASE)
# Up to the last "@", since people leave one in a password unescaped.
_SECRETS = re.compile(r"(?<=://)[^:/@]*:(.*)@|password=([^&]*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class PostgresAddress:
    """A PostgreSQL database. As text it has no password.

    Attributes:
        url: The whole URL, for connecting only.
    """

    url: str

    def __str__(self) -> str:
        without_user = re.sub(r"(://[^:/@]*):.*@", r"\1@", self.url, flags=re.DOTALL)
        return re.sub(r"\w*password=[^&]*&?", "", without_user).rstrip("?&")

    def __repr__(self) -> str:
        return f"PostgresAddress({str(self)!r})"


StorePlace = Path | PostgresAddress


def without_secrets(text: str, address: PostgresAddress) -> str:
    """libpq quotes the parts of a URL that it cannot read, and takes some passwords for hosts."""
    for found in _SECRETS.finditer(address.url):
        secret = found[1] or found[2] or ""
        for part in sorted({secret, *re.split(r"[@/:?#,]", secret)}, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(part)}(?!\w)", "***", text) if part else text
    return text


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def store_place(given: str | os.PathLike[str] | PostgresAddress) -> StorePlace:
    """Raises `UsageError` for the URL of anything but PostgreSQL."""
    if isinstance(given, PostgresAddress):
        return given
    if not (isinstance(given, str) and (url := _URL.match(given))):
        return Path(given).absolute()
    # As SQLAlchemy's users have it, a scheme may name a driver after a plus.
    if url[1].casefold().partition("+")[0] not in ("postgresql", "postgres"):
        raise UsageError(f'A store is a file\'s path or "postgresql://...", not "{url[0]}...".')
    rest = given[url.end() :].strip()
    # libpq would take a part of such a password for the host, and ask the network for it.
    if re.match(r"[^/@]*@[^?]*@|[^:/@]*:(?!\d+[/?,])[^@]*[/?][^@]*@", rest):
        raise UsageError('The store\'s password has "@", "/" or "?". Write them as %40, %2F, %3F.')
    return PostgresAddress(f"postgresql://{rest}")
