"""Files that go into a run or come out of a tool. Records hold their hash, never their bytes."""

import dataclasses
import hashlib
import mimetypes
import os
import re
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import force_setattr

from covey._errors import UsageError
from covey._files import read_bytes

MAX_FILE_BYTES = 20_000_000
MAX_FILES = 20

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-\d"),
}
BINARY_TYPES = tuple(_SIGNATURES)
_TEXT_TYPE = re.compile(r"text/[\w.+-]+|application/(json|xml|yaml|toml)")
_MAX_NAME_CHARS = 200


class Content:
    """A file's bytes. While anything holds this, every `File` with that hash can be read."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_in_memory = weakref.WeakValueDictionary[str, Content]()


def hold(sha256: str, data: bytes) -> Content:
    return _in_memory.setdefault(sha256, Content(data))


def content_of(file: "File") -> Content | None:
    return _in_memory.get(file.sha256)


class File(msgspec.Struct, frozen=True, dict=True, omit_defaults=True, tag="file"):
    """An image, a PDF or a text, for a run to be given or a tool to return.

    Args:
        source: Its path, or its bytes. At most 20,000,000 of them.
        media_type: PNG, JPEG, GIF, WebP and PDF are detected from their first bytes. Anything else
            must be text in UTF-8, and this says which kind, such as "text/csv".
        name: The name that models and people see. By default, the path's last part.

    Attributes:
        sha256: The hash of its bytes, under which it is stored once.
        size: In bytes.

    Raises:
        UsageError: It cannot be read, is empty or too large, or is none of those kinds.

    Examples:
        >>> File(b"id,total\\n7,80", name="orders.csv").media_type
        'text/csv'
    """

    if TYPE_CHECKING:

        def __init__(
            self,
            source: str | os.PathLike[str] | bytes,
            media_type: str | None = None,
            name: str | None = None,
        ) -> None: ...

    # Only the constructor takes a source. Decoding must refuse one, or a model could name a path.
    source: None = None
    media_type: str = ""
    name: str = ""
    sha256: str = ""
    size: int = 0

    _content = None

    def __post_init__(self) -> None:
        given: Any = self.source
        if given is None and self.sha256:  # it comes from a record
            vars(self)["_content"] = content_of(self)
            return
        name = self.name or ""
        if isinstance(given, str | os.PathLike):
            data = read_bytes(Path(given), max_bytes=MAX_FILE_BYTES)
            name = name or Path(given).name
        elif isinstance(given, bytes | bytearray | memoryview):
            data = bytes(given)
        elif given is None:  # which msgspec, as it decodes, reports as a value that does not fit
            raise TypeError("a File needs a path or bytes")
        else:
            raise UsageError(f"A File is made from a path or from bytes, not {given!r:.80}.")
        name = "".join(filter(str.isprintable, name))[:_MAX_NAME_CHARS]
        media_type = _media_type_of(data, self.media_type or "", name)
        sha256 = hashlib.sha256(data).hexdigest()
        values = None, media_type, name, sha256, len(data)
        for field, value in zip(self.__struct_fields__, values, strict=True):
            force_setattr(self, field, value)
        vars(self)["_content"] = hold(sha256, data)

    @property
    def data(self) -> bytes:
        """Its bytes.

        Raises:
            UsageError: It was read from a record. `Group.read_file` gets them from the store.
        """
        if (content := content_of(self)) is None:
            raise UsageError(f"{self} is only in the store. Use `await group.read_file(file)`.")
        return content.data

    @property
    def is_text(self) -> bool:
        """Whether it is text, which every model can take."""
        return self.media_type not in _SIGNATURES

    def __str__(self) -> str:
        return f"{self.name or 'a file'} ({self.media_type}, {self.size:,} bytes)"

    def __repr__(self) -> str:
        return f"<File {self}>"


def _media_type_of(data: bytes, claimed: str, name: str) -> str:
    """The bytes decide, since a provider refuses a JPEG that is said to be a PNG."""
    what = name or "The file"
    if not data:
        raise UsageError(f"{what}: is empty.")
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{what}: is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return media_type
    claimed = claimed.partition(";")[0].strip().lower() or mimetypes.guess_type(name)[0] or ""
    if claimed in _SIGNATURES:
        raise UsageError(f"{what}: does not hold {claimed}, as it is said to. Save it again.")
    try:
        is_text = "\0" not in data.decode()
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        raise UsageError(
            f"{what}: is not a PNG, JPEG, GIF, WebP or PDF, and not text in UTF-8. "
            "Save it as one of those."
        )
    return claimed if _TEXT_TYPE.fullmatch(claimed) else "text/plain"


def as_files(given: Any) -> tuple[File, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, File) for each in given):
        raise UsageError('files is a list, such as [covey.File("scan.pdf")].')
    if len(given) > MAX_FILES:
        raise UsageError(f"A message has {len(given)} files, and the limit is {MAX_FILES}.")
    return tuple(given)


def files_in(value: Any) -> tuple[File, ...]:
    """The files in a value that has been stored as JSON, and so has no cycle."""
    found: dict[File, None] = {}
    pending = [value] if _in_memory else []
    while pending:
        if isinstance(part := pending.pop(), File):
            found[part] = None
        elif not isinstance(part, str | int | float):
            pending += reversed(list(_members_of(part)))
    return tuple(found)


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name) for field in dataclasses.fields(value))
    return ()
