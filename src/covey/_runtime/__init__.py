"""Runs a group: turns, calls, limits, and the journal that lets a run survive a crash.

This is all that the other packages may import. docs/architecture.md has the layout.
"""

from covey._runtime.definitions import events
from covey._runtime.definitions.codec import (
    ANY,
    TEXT,
    Codec,
    Stored,
    TypeMismatch,
    as_text,
    codec_for,
)
from covey._runtime.definitions.digests import describe_code, digest
from covey._runtime.definitions.events import (
    AgentCompleted,
    AgentStarted,
    Complete,
    Error,
    GroupEvent,
    ReasoningChunk,
    Started,
    TextChunk,
    ToolCallCompleted,
    ToolCallStarted,
)
from covey._runtime.definitions.extensions import extensions
from covey._runtime.definitions.files import BINARY_TYPES, MAX_FILE_BYTES, MAX_FILES, File, hold
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.limits import MAX_TEXT_CHARS, Limits, Usage, backoff
from covey._runtime.definitions.member import (
    Member,
    MemberSpec,
    Participant,
    RemoteLink,
    Role,
    spec_of,
)
from covey._runtime.definitions.memory import ALLOWS, MEMORY_TYPES, Block, Hit, Memory, Write
from covey._runtime.definitions.messages import (
    HostedModel,
    LanguageModel,
    Message,
    ModelError,
    ModelErrorKind,
    ModelReply,
    ModelRequest,
    OnChunk,
    Passage,
    Reasoning,
    ToolRequest,
)
from covey._runtime.definitions.plain import read_json
from covey._runtime.definitions.result import (
    Action,
    Cost,
    Outcome,
    Pending,
    Problem,
    Response,
    Result,
    Status,
)
from covey._runtime.definitions.signature import (
    Arguments,
    Parameters,
    ToolSignature,
    exact_of,
    hints_of,
    is_async,
)
from covey._runtime.definitions.tokens import shortened, tokens_in
from covey._runtime.definitions.tool import (
    AnyTool,
    DescribedFunction,
    ErrorResult,
    LeavingTool,
    MergingTool,
    Tool,
    ToolDecorator,
    ToolOptions,
    Toolset,
    invoke,
    signature_of,
    tool,
    without_body,
)
from covey._runtime.definitions.turn import (
    ConnectedTools,
    Lineage,
    Overrides,
    RunInfo,
    TurnInfo,
    TurnOptions,
)
from covey._runtime.engine.context import Context, Guardrail, Pattern, StateScope
from covey._runtime.engine.memory import TurnMemory
from covey._runtime.engine.scheduling import TurnView, current_step, current_turn, is_deadline
from covey._runtime.engine.window import HistoryWindow, without_files
from covey._runtime.executor import Executor, LocalExecutor, MemberCall, ModelCall, ToolCall
from covey._runtime.group import Group, group_spec, open_service, service_of, temporal_address
from covey._runtime.group_memory import GroupMemory
from covey._runtime.journal import entries
from covey._runtime.journal.account import (
    Moment,
    RecordedCall,
    decision_in,
    model_calls_of,
    not_recorded_in,
    timeline_of,
)
from covey._runtime.journal.effects import MAY_STILL_LAND, spell
from covey._runtime.journal.journal import Journal
from covey._runtime.journal.notes import history_note
from covey._runtime.journal.reading import response_of
from covey._runtime.listing import STATUSES, Listed, RunFilter, RunSummary, page_of_runs
from covey._runtime.local_service import LocalRunService, copy_to_postgres
from covey._runtime.service import (
    Answer,
    RunRequest,
    RunService,
    StoredRun,
    Taken,
    TemporalAddress,
    announce_end,
    new_run_id,
    nothing_to_cancel,
    started_event,
)
from covey._runtime.storage import operations
from covey._runtime.storage.base import PATIENCE, Conflict, StoreError, StoreUnavailable
from covey._runtime.storage.locks import locks_at
from covey._runtime.storage.memory import MemoryStorage
from covey._runtime.storage.operations import Forgotten
from covey._runtime.storage.places import PostgresAddress, StorePlace, is_url, store_place
from covey._runtime.storage.records import Lease, RunRecord
from covey._runtime.storage.sqlite.schema import FORMAT_VERSION

__all__ = [
    "ALLOWS",
    "ANY",
    "BINARY_TYPES",
    "FORMAT_VERSION",
    "MAX_FILES",
    "MAX_FILE_BYTES",
    "MAX_TEXT_CHARS",
    "MAY_STILL_LAND",
    "MEMORY_TYPES",
    "PATIENCE",
    "STATUSES",
    "TEXT",
    "Action",
    "AgentCompleted",
    "AgentStarted",
    "Answer",
    "AnyTool",
    "Arguments",
    "Block",
    "Codec",
    "Complete",
    "Conflict",
    "ConnectedTools",
    "Context",
    "Cost",
    "DescribedFunction",
    "Error",
    "ErrorResult",
    "Executor",
    "File",
    "Forgotten",
    "Group",
    "GroupEvent",
    "GroupMemory",
    "GroupSpec",
    "Guardrail",
    "HistoryWindow",
    "Hit",
    "HostedModel",
    "Journal",
    "LanguageModel",
    "Lease",
    "LeavingTool",
    "Limits",
    "Lineage",
    "Listed",
    "LocalExecutor",
    "LocalRunService",
    "Member",
    "MemberCall",
    "MemberSpec",
    "Memory",
    "MemoryStorage",
    "MergingTool",
    "Message",
    "ModelCall",
    "ModelError",
    "ModelErrorKind",
    "ModelReply",
    "ModelRequest",
    "Moment",
    "OnChunk",
    "Outcome",
    "Overrides",
    "Parameters",
    "Participant",
    "Passage",
    "Pattern",
    "Pending",
    "PostgresAddress",
    "Problem",
    "Reasoning",
    "ReasoningChunk",
    "RecordedCall",
    "RemoteLink",
    "Response",
    "Result",
    "Role",
    "RunFilter",
    "RunInfo",
    "RunRecord",
    "RunRequest",
    "RunService",
    "RunSummary",
    "Started",
    "StateScope",
    "Status",
    "StoreError",
    "StorePlace",
    "StoreUnavailable",
    "Stored",
    "StoredRun",
    "Taken",
    "TemporalAddress",
    "TextChunk",
    "Tool",
    "ToolCall",
    "ToolCallCompleted",
    "ToolCallStarted",
    "ToolDecorator",
    "ToolOptions",
    "ToolRequest",
    "ToolSignature",
    "Toolset",
    "TurnInfo",
    "TurnMemory",
    "TurnOptions",
    "TurnView",
    "TypeMismatch",
    "Usage",
    "Write",
    "announce_end",
    "as_text",
    "backoff",
    "codec_for",
    "copy_to_postgres",
    "current_step",
    "current_turn",
    "decision_in",
    "describe_code",
    "digest",
    "entries",
    "events",
    "exact_of",
    "extensions",
    "group_spec",
    "hints_of",
    "history_note",
    "hold",
    "invoke",
    "is_async",
    "is_deadline",
    "is_url",
    "locks_at",
    "model_calls_of",
    "new_run_id",
    "not_recorded_in",
    "nothing_to_cancel",
    "open_service",
    "operations",
    "page_of_runs",
    "read_json",
    "response_of",
    "service_of",
    "shortened",
    "signature_of",
    "spec_of",
    "spell",
    "started_event",
    "store_place",
    "temporal_address",
    "timeline_of",
    "tokens_in",
    "tool",
    "without_body",
    "without_files",
]
