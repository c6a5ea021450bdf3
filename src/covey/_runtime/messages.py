"""What is said to and by a model, in types that belong to no provider."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec

from covey._errors import CoveyError
from covey._runtime.limits import Usage
from covey._runtime.tool import Tool


class ToolRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's wish to call a tool. `arguments` is JSON as the model wrote it, broken or not."""

    name: str
    arguments: str = "{}"
    id: str = ""
    provider_data: dict[str, Any] | None = None


class Reasoning(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    # Signatures and ids that a provider demands back, untouched, while tools are being called.
    provider_data: dict[str, Any] | None = None


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """One message. What another agent said has the role "user", and its name in `agent`."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    agent: str | None = None
    calls: tuple[ToolRequest, ...] = ()
    reasoning: tuple[Reasoning, ...] = ()
    call_id: str | None = None
    tool: str | None = None
    failed: bool = False


class ModelRequest(msgspec.Struct, frozen=True):
    """All that a model is given. `index` counts this agent's requests to it in this run."""

    agent: str
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[Tool[Any]] = ()
    output_schema: dict[str, Any] | None = None
    index: int = 0
    timeout: float = 120


class ModelReply(msgspec.Struct, frozen=True, omit_defaults=True):
    message: Message
    usage: Usage = msgspec.field(default_factory=Usage)
    cut_short: bool = False


class ModelError(CoveyError):
    """A request to a model failed. Statuses that may pass, and no status at all, are retried."""

    def __init__(
        self, message: str = "", *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message or f"HTTP {status}")
        self.status = status
        self.retry_after = retry_after

    @property
    def passing(self) -> bool:
        return self.status is None or self.status in (408, 409, 425, 429) or self.status >= 500


# Takes a piece of text, and whether it is reasoning.
OnChunk = Callable[[str, bool], None]


@runtime_checkable
class LanguageModel(Protocol):
    @property
    def name(self) -> str: ...

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        """One try at one reply. Raises `ModelError`."""
