"""A drive's files: each is stored before any entry names it, and read at most once."""

from collections.abc import Iterable

from covey import _clock
from covey._errors import Failure
from covey._runtime.definitions.files import Content, File, content_of, hold
from covey._runtime.engine.recorder import Recorder
from covey._runtime.storage.operations import ReadFile, StoreFile, holders_of
from covey._runtime.storage.records import RunRecord


class RunFiles:
    def __init__(self, recorder: Recorder, record: RunRecord) -> None:
        self._recorder = recorder
        self._holders = holders_of(record.id, record.conversation)
        # This keeps them readable until the drive is over.
        self._held: dict[str, Content] = {}
        self._saved: set[str] = set()

    async def save(self, files: Iterable[File]) -> None:
        """Of a file that is stored already, this only notes that the run needs it too."""
        for file in files:
            if file.sha256 not in self._saved:
                await self.load([file])
                operation = StoreFile(file.sha256, file.data, self._holders)
                await self._recorder.commit(operation, closing=True)
                self._saved.add(file.sha256)

    async def load(self, files: Iterable[File]) -> None:
        """Make their `data` readable. Raises `Failure`."""
        for file in files:
            if file.sha256 not in self._held:
                # What is in memory differs on replay, and on Temporal a read is a recorded call.
                if _clock.REPLAYED.get() or (content := content_of(file)) is None:
                    data = await self._recorder.read(ReadFile(file.sha256))
                    if (content := hold(file.sha256, data) if data else content_of(file)) is None:
                        raise Failure(f"{file} is not in the store", "UNSUPPORTED_FILE")
                self._held[file.sha256] = content
