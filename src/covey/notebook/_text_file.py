"""A data file as text, packed or not. It is read in pieces, so its size costs no memory."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from covey._errors import UsageError, describe

MAX_FILE_BYTES = 500_000_000
_PIECE = 2**20
_SAMPLE_BYTES = 2**16
# What Excel writes. Among all code pages, a short file would often be taken for the wrong one.
_DETECTED = ["utf_8", "cp1252", "utf_16"]
_NAME_IT = "Name its encoding, such as --encoding cp1250."


@dataclasses.dataclass(frozen=True)
class TextFile:
    """`encoding` is a name that Python and pandas take."""

    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        """Check a file's unpacked size, and find its encoding.

        Args:
            path: The file. A name that ends in .gz is unpacked.
            encoding: The encoding, if the user has named it.

        Returns:
            The file.

        Raises:
            UsageError: It is too large or damaged, or its encoding is none that is detected.
        """
        import charset_normalizer

        sample, size = b"", 0
        with _bytes_of(path) as file:
            while piece := file.read(_SAMPLE_BYTES):
                if (size := size + len(piece)) > MAX_FILE_BYTES:
                    raise UsageError(f"{path}: unpacks to more than {MAX_FILE_BYTES:,} bytes.")
                # Only bytes beyond ASCII tell encodings apart, and the first may come late.
                if not sample and not piece.isascii():
                    sample = piece + _to_end_of_character(file)
        if encoding is None and sample:
            found = charset_normalizer.from_bytes(
                sample, cp_isolation=_DETECTED, threshold=0.5, preemptive_behaviour=False
            ).best()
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
                place = f"{self.path}: line {self._first_bad_line()}"
                raise UsageError(f"{place} is not {self.encoding}. {_NAME_IT}") from None

    def pieces(self) -> Iterator[str]:
        """Read the whole text, a run of whole lines at a time.

        Raises:
            UsageError: It is not in the encoding.
        """
        with self.lines() as file:
            while piece := file.read(_PIECE):
                yield piece + file.readline()

    def _first_bad_line(self) -> int:
        with _bytes_of(self.path) as file, contextlib.suppress(UnicodeError):
            text = io.TextIOWrapper(file, self.encoding, "replace")
            return next((n for n, line in enumerate(text, 1) if "\ufffd" in line), 1)
        return 1


def _to_end_of_character(file: BinaryIO) -> bytes:
    """Read on, two bytes at a time, to where neither UTF-8 nor UTF-16 can be in a character."""
    more = b""
    while len(more) < _SAMPLE_BYTES and (pair := file.read(2)):
        more += pair
        if pair.isascii():
            break
    return more


@contextlib.contextmanager
def _bytes_of(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: is not a whole gzip file ({describe(error)}).") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
