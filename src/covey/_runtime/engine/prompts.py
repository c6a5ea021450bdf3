"""Keeping what a drive sends to models. Each part is stored once, by whoever shares it.

Instructions and tools are shared by all runs, and a conversation's messages by its runs, so those
go to the store's table. It is written with the reply, and so costs no commit of its own. All else
goes into the run's journal, as everything does where the store has no table that lasts.
"""

import msgspec

from covey._runtime.definitions.messages import ModelRequest
from covey._runtime.engine.recorder import Recorder
from covey._runtime.journal.entries import Prompt, Texts
from covey._runtime.journal.prompts import Parts, Splitter
from covey._runtime.storage.base import Storage
from covey._runtime.storage.operations import StoreTexts, holders_of
from covey._runtime.storage.records import RunRecord


class RunPrompts:
    def __init__(self, recorder: Recorder, record: RunRecord, storage: Storage) -> None:
        self._recorder = recorder
        self._holders = holders_of(record.id, record.conversation)
        self._has_table = storage.place is not None
        self._room = storage.room_for_prompts - sum(map(len, recorder.journal.texts.values()))
        # By holder and hash, the parts that this drive has stored or is about to.
        self._seen: dict[str, set[str]] = {}
        self._unstored: StoreTexts | None = None
        self._splitter = Splitter()

    def keep(self, request: ModelRequest, *, private: bool, unchecked: bool) -> Prompt | None:
        """`None` if it cannot be stored as JSON.

        Args:
            request: What is about to be sent.
            private: Its messages are no part of the conversation, and go with the run.
            unchecked: It may hold what an input guardrail will remove, so only hashes are kept.
        """
        try:
            prompt, own, said = self._splitter.split(request)
        except (UnicodeEncodeError, TypeError):
            return None
        if unchecked:
            return prompt
        run, *conversation = self._holders
        if self._has_table:
            self._for_table(run, list(own.texts), own)
        else:
            self._into_journal(own)
        if self._has_table and conversation and not private:
            self._for_table(conversation[0], prompt.messages, said)
        else:
            self._into_journal(said)
        return prompt

    def _into_journal(self, parts: Parts) -> None:
        known = self._recorder.journal.texts
        new = {name: msgspec.Raw(text) for name, text in parts.texts.items() if name not in known}
        if new and (size := sum(map(len, new.values()))) <= self._room:
            self._room -= size
            self._recorder.add(Texts("", new))

    def _for_table(self, holder: str, top: list[str], parts: Parts) -> None:
        seen = self._seen.setdefault(holder, set())
        if new := {name: text for name, text in parts.texts.items() if name not in seen}:
            seen.update(new)
            unstored = self._unstored = self._unstored or StoreTexts({}, {}, {})
            unstored.texts.update(new)
            unstored.children.update(parts.children)
            unstored.tops.setdefault(holder, []).extend(name for name in top if name in new)

    def take_unstored(self) -> StoreTexts | None:
        """The caller must commit it."""
        unstored, self._unstored = self._unstored, None
        return unstored

    async def flush(self) -> None:
        """Store the parts of the requests that got no reply."""
        if unstored := self.take_unstored():
            await self._recorder.commit(unstored, closing=True)
