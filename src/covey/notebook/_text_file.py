"""A data file as text, packed or not. It is read in pieces, so its size costs no memory."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from covey._errors import UsageError, describe

MAX_FILE_BYTES = 500_000_000
_PIECE = 2**16
# Only the encodings that Excel writes. Given every code page, detection often gets short files
# wrong.
_DETECTED = ["utf_8", "cp1252", "utf_16"]
_MAX_CHAOS = 0.5
_NAME_IT = "Name its encoding, such as --encoding cp1250."


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A text file, gzipped or not. `encoding` is a name that both Python and pandas accept."""

    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        """Find a file's encoding.

        Args:
            path: The file. A name that ends in .gz is unpacked.
            encoding: The encoding, if the user has named it.

        Returns:
            The file.

        Raises:
            UsageError: It is too large or damaged, or its encoding is none that is detected.
        """
        import charset_normalizer

        # Only bytes beyond ASCII tell encodings apart, and the first may come late.
        sample = next((piece for piece in _pieces_of(path) if not piece.isascii()), b"")
        if encoding is None and sample:
            matches = charset_normalizer.from_bytes(
                sample, cp_isolation=_DETECTED, threshold=math.inf, preemptive_behaviour=False
            )
            # Trust valid UTF-8 or a byte order mark, even if the text does not look like prose.
            sure = [m for m in matches if m.encoding == "utf_8" or m.bom]
            found = next(iter(sure or [m for m in matches if m.chaos < _MAX_CHAOS]), None)
            if found is None:
                raise UsageError(f"{path}: is not UTF-8, UTF-16 or Windows-1252. {_NAME_IT}")
            encoding = found.encoding
        name = codecs.lookup(encoding or "utf-8").name
        marked = name == "utf-8" and sample.startswith(codecs.BOM_UTF8)
        return cls(path, "utf-8-sig" if marked else name)

    @contextlib.contextmanager
    def lines(self) -> Iterator[io.TextIOWrapper]:
        """Open the text, with its line ends as they are.

        Raises:
            UsageError: What was read is not in the encoding.
        """
        with _bytes_of(self.path) as file:
            try:
                yield io.TextIOWrapper(file, self.encoding, newline="")
            except UnicodeError:
                raise self._not_in_encoding() from None

    def pieces(self) -> Iterator[str]:
        """Read the whole text, in pieces that may end anywhere.

        Raises:
            UsageError: It is too large or damaged, or is not in the encoding.
        """
        try:
            yield from codecs.iterdecode(_pieces_of(self.path), self.encoding)
        except UnicodeError:
            raise self._not_in_encoding() from None

    def _not_in_encoding(self) -> UsageError:
        line = 1
        with _bytes_of(self.path) as file, contextlib.suppress(UnicodeError):
            text = io.TextIOWrapper(file, self.encoding, "replace")
            line = next((n for n, each in enumerate(text, 1) if "\ufffd" in each), 1)
        return UsageError(f"{self.path}: line {line} is not {self.encoding}. {_NAME_IT}")


def require_within_limit(path: Path) -> None:
    """Refuse a data file that is too large.

    Raises:
        UsageError: It has more than `MAX_FILE_BYTES`.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(
            f"{path}: is larger than the limit of {MAX_FILE_BYTES:,} bytes. Use a sample of it."
        )


def _pieces_of(path: Path) -> Iterator[bytes]:
    """Read the bytes in pieces that can be decoded separately.

    Where possible a piece ends in two ASCII bytes, so it splits no UTF-8 or UTF-16 character.
    """
    size = 0
    with _bytes_of(path) as file:
        while piece := file.read(_PIECE):
            for _ in range(1000):
                if piece[-2:].isascii() or not (pair := file.read(2)):
                    break
                piece += pair
            if (size := size + len(piece)) > MAX_FILE_BYTES:
                raise UsageError(f"{path}: unpacks to more than {MAX_FILE_BYTES:,} bytes.")
            yield piece


@contextlib.contextmanager
def _bytes_of(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: is not a whole gzip file ({describe(error)}).") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
