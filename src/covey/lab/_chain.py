"""An append-only log in which each entry's hash covers all that came before."""

from hashlib import sha256


class HashChain:
    def __init__(self) -> None:
        self.entries: list[bytes] = []
        self._head = b""

    def append(self, entry: bytes) -> None:
        self.entries.append(entry)
        self._head = sha256(self._head + entry).digest()

    @property
    def head(self) -> str:
        return self._head.hex()

    def verify(self) -> bool:
        """Whether the entries are still those that made the head."""
        again = HashChain()
        for entry in self.entries:
            again.append(entry)
        return again.head == self.head
