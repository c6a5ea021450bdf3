"""An append-only log in which each entry's hash covers all that came before."""

from hashlib import sha256


class HashChain:
    def __init__(self) -> None:
        self.entries: list[bytes] = []
        self.digest = b""

    def append(self, entry: bytes) -> None:
        """Add an entry, and update the head."""
        self.entries.append(entry)
        self.digest = sha256(self.digest + entry).digest()

    @property
    def head(self) -> str:
        """The hash of all entries so far, in hex."""
        return self.digest.hex()

    def verify(self) -> bool:
        """Whether hashing the entries again gives the same head."""
        again = HashChain()
        for entry in self.entries:
            again.append(entry)
        return again.head == self.head
