"""The tables, and the steps from each format to the next. A released step never changes.

The columns named `team` hold a group's name.
"""

from covey._errors import UsageError
from covey._runtime.storage.sqlite.connection import Connection

_APPLICATION_ID = int.from_bytes(b"covy")

_FORMAT_1 = """
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    team TEXT NOT NULL,
    conversation TEXT,
    status TEXT NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    opening BLOB NOT NULL,
    outcome BLOB
);
CREATE TABLE journal (
    number INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    entries BLOB NOT NULL
);
CREATE INDEX journal_by_run ON journal (run);
CREATE TABLE messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    team TEXT NOT NULL,
    conversation TEXT NOT NULL,
    private_to TEXT,
    run TEXT NOT NULL,
    messages BLOB NOT NULL
);
CREATE INDEX messages_by_conversation ON messages (team, conversation);
CREATE TABLE state (
    team TEXT NOT NULL,
    holder TEXT NOT NULL,
    name TEXT NOT NULL,
    revision INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (team, holder, name)
) WITHOUT ROWID;
CREATE INDEX state_by_holder ON state (holder);
CREATE TABLE claims (
    holder TEXT NOT NULL,
    tool TEXT NOT NULL,
    use TEXT NOT NULL,
    effect TEXT NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (holder, tool, use, effect)
) WITHOUT ROWID;
CREATE INDEX claims_by_effect ON claims (effect);
CREATE TABLE retired (digest BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE pauses (team TEXT, member TEXT, PRIMARY KEY (team, member)) WITHOUT ROWID;
CREATE TABLE blocks (
    id INTEGER PRIMARY KEY,
    place TEXT NOT NULL,
    holder TEXT NOT NULL,
    label TEXT NOT NULL,
    spec BLOB NOT NULL,
    revision INTEGER NOT NULL,
    size INTEGER NOT NULL,
    UNIQUE (place, holder, label)
);
CREATE TABLE passages (
    id INTEGER PRIMARY KEY,
    block INTEGER NOT NULL,
    text TEXT NOT NULL,
    appended_in TEXT
);
CREATE INDEX passages_by_block ON passages (block);
CREATE VIRTUAL TABLE passages_fts USING fts5 (
    text, content = passages, content_rowid = id, tokenize = 'porter unicode61'
);
CREATE TRIGGER passage_added AFTER INSERT ON passages BEGIN
    INSERT INTO passages_fts (rowid, text) VALUES (new.id, new.text); END;
CREATE TRIGGER passage_removed AFTER DELETE ON passages BEGIN
    INSERT INTO passages_fts (passages_fts, rowid, text) VALUES ('delete', old.id, old.text); END;
CREATE TABLE block_writes (
    block INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    action TEXT NOT NULL,
    agent TEXT NOT NULL,
    run TEXT NOT NULL,
    time REAL NOT NULL,
    text TEXT NOT NULL,
    made_in TEXT NOT NULL,
    PRIMARY KEY (block, revision)
);
CREATE TRIGGER block_removed AFTER DELETE ON blocks BEGIN
    DELETE FROM passages WHERE block = old.id; DELETE FROM block_writes WHERE block = old.id; END;
CREATE TABLE shares (
    agent TEXT NOT NULL,
    holder TEXT NOT NULL,
    label TEXT NOT NULL,
    spec BLOB NOT NULL,
    PRIMARY KEY (agent, holder, label)
) WITHOUT ROWID;
CREATE TABLE sources (
    name TEXT PRIMARY KEY,
    cursor BLOB,
    dropped INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE inbox (
    number INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    run TEXT NOT NULL UNIQUE,
    conversation TEXT,
    message TEXT NOT NULL,
    facts BLOB NOT NULL
);
CREATE INDEX inbox_by_source ON inbox (source);
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    run TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX events_by_run ON events (run);
CREATE TRIGGER run_removed AFTER DELETE ON runs BEGIN DELETE FROM events WHERE run = old.id; END
"""

# The index of leases answers the fence without reading a row's message, which may be large.
# A process of format 1 that still has the file open knows no epochs, so the trigger stops it.
_FORMAT_2 = """
ALTER TABLE runs ADD COLUMN epoch INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN driven INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN announced INTEGER NOT NULL DEFAULT -1;
CREATE INDEX runs_by_status ON runs (status, number);
CREATE INDEX runs_by_team ON runs (team, number);
CREATE INDEX runs_by_conversation ON runs (conversation, number) WHERE conversation IS NOT NULL;
CREATE INDEX runs_by_prefix ON runs (substr(id, 1, instr(id, ':')), number)
    WHERE substr(id, 1, 1) = '@';
CREATE INDEX runs_unannounced ON runs (number) WHERE status = 'waiting' AND announced < epoch;
CREATE INDEX runs_leases ON runs (number, epoch, status);
CREATE INDEX runs_driven ON runs (team, conversation) WHERE driven;
ALTER TABLE messages ADD COLUMN kind TEXT;
ALTER TABLE messages ADD COLUMN tag TEXT;
ALTER TABLE inbox ADD COLUMN files BLOB;
CREATE UNIQUE INDEX messages_by_tag ON messages (run, tag) WHERE tag IS NOT NULL;
CREATE INDEX messages_cuts ON messages (team, conversation, private_to, number DESC)
    WHERE kind = 'cut';
CREATE TABLE files (sha256 TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE file_uses (holder TEXT, sha256 TEXT, PRIMARY KEY (holder, sha256)) WITHOUT ROWID;
CREATE INDEX file_uses_by_file ON file_uses (sha256);
CREATE TRIGGER run_without_epoch BEFORE INSERT ON runs WHEN new.epoch = 0 BEGIN
    SELECT RAISE(ABORT, 'a newer covey has upgraded this store. Upgrade this one too'); END
"""

_STEPS = (_FORMAT_1, _FORMAT_2)
FORMAT_VERSION = len(_STEPS)


def format_of(db: Connection, name: object) -> int:
    """The format of a database, or 0 if it is empty.

    Raises:
        UsageError: It is another program's, or a newer covey's.
    """
    if db.value("SELECT 1 FROM sqlite_schema") is None:
        return 0
    if db.value("PRAGMA application_id") != _APPLICATION_ID:
        raise UsageError(f"{name}: is another program's database. Choose another file.")
    return readable_format(db.value("PRAGMA user_version"), name, "file")


def readable_format(version: int, name: object, kind: str) -> int:
    """Gives `version`. Raises `UsageError` if it is a newer covey's."""
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{name}: was written by a newer covey (store format {version}; this one "
            f"reads up to {FORMAT_VERSION}). Upgrade covey. The {kind} was not changed."
        )
    return version


def upgrade(db: Connection, version: int) -> None:
    """Bring a database up from `version`. Inside a transaction, so that a kill leaves it whole."""
    for step in _STEPS[version:]:
        for statement in step.split(";\n"):
            db.query(statement)
    db.query(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.query(f"PRAGMA user_version = {FORMAT_VERSION}")
