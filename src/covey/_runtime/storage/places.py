"""Where a store is: a SQLite file, or a PostgreSQL database."""

import dataclasses
import os
import re
from pathlib import Path

from covey._errors import UsageError

_URL = re.compile(r"\s*([a-z][\w+.-]*)://", re.IGNORECASE)
# As libpq reads a URL: the user and password end at an "@" before any "/".
_BEFORE_THE_HOST = r"(?<=://)([^:/@]*):([^/@]*)@"
_IN_THE_QUERY = r"(?<=[?&])\w*password=([^&]*)&?"

# A mistyped URL, libpq's "host=... dbname=...", or a variable that nothing expanded. As a file's
# name it would give each server a store of its own, and put the password in every message.
_MEANT_FOR_A_DATABASE = re.compile(
    r"postgres(ql)?(\+\w+)?:/|\b(host|dbname|user|password)=[^\s/]+\s+\w+=|(^|/)\$\{?\w+\}?$",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class PostgresAddress:
    """A PostgreSQL database. As text it has no password.

    Attributes:
        url: The whole URL, for connecting only.
    """

    url: str

    def __str__(self) -> str:
        without_password = re.sub(_BEFORE_THE_HOST, r"\1@", self.url, count=1)
        return re.sub(_IN_THE_QUERY, "", without_password).rstrip("?&")

    def __repr__(self) -> str:
        return f"PostgresAddress({str(self)!r})"


StorePlace = Path | PostgresAddress


def without_secrets(text: str, address: PostgresAddress) -> str:
    """libpq quotes the parts of a URL that it cannot read."""
    secrets = [password for _, password in re.findall(_BEFORE_THE_HOST, address.url)]
    for secret in filter(None, [*secrets, *re.findall(_IN_THE_QUERY, address.url)]):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def store_place(given: str | os.PathLike[str] | PostgresAddress) -> StorePlace:
    """Raises `UsageError` for any URL but a well-formed one of PostgreSQL."""
    if isinstance(given, PostgresAddress):
        return given
    if not (isinstance(given, str) and (url := _URL.match(given))):
        if _MEANT_FOR_A_DATABASE.search(os.fspath(given)):
            raise UsageError(
                "The store is neither a file's path nor a URL. Give a database as text that starts "
                'with "postgresql://", with no quotes, "key=value" pairs or $VARIABLE.'
            )
        return Path(given).absolute()
    # As SQLAlchemy's users have it, a scheme may name a driver after a plus.
    if url[1].casefold().partition("+")[0] not in ("postgresql", "postgres"):
        raise UsageError(f'A store is a file\'s path or "postgresql://...", not "{url[0]}...".')
    rest = given[url.end() :].strip()
    # libpq would take a part of such a password for the host, and ask the network for it.
    if "@" in re.sub(r"\A[^/?@]*@", "", rest):
        raise UsageError(
            'In a store\'s URL, write a password\'s "@", "/" and "?" as %40, %2F, %3F.'
        )
    if re.search(r"password=[^&]*&[^&=]+(&|$)", rest):
        raise UsageError("In a store's URL, write a password's \"&\" as %26.")
    return PostgresAddress(f"postgresql://{rest}")
