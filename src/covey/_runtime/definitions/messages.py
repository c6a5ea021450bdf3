"""What is said to and by a model, in types that belong to no provider."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec

from covey._errors import CoveyError
from covey._runtime.definitions.files import File
from covey._runtime.definitions.limits import Usage
from covey._runtime.definitions.tool import AnyTool


class ToolRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tool call that a model asked for. `arguments` is its raw JSON, which may be broken."""

    name: str
    arguments: str = "{}"
    id: str = ""
    provider_data: dict[str, Any] | None = None
    cut_short: bool = False
    """Whether the token limit may have ended it early. Such a call is refused, and never run."""


class Reasoning(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model thought before it replied."""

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
    error_code: str | None = None
    """For a tool's result that `failed`, the code of the failure."""
    provider_data: dict[str, Any] | None = None
    """A reply's provider and the order of its parts, so it can be sent back unchanged."""
    files: tuple[File, ...] = ()
    """What came with a user's message or a tool's result."""

    @property
    def is_tool_use(self) -> bool:
        """Whether it is a model's call or a tool's result."""
        return self.role == "tool" or bool(self.calls)


def inline_text_files(message: Message) -> Message:
    """With its text files in its text, where any model can read them."""
    texts = (f"[File: {f}]\n{f.data.decode('utf-8-sig')}" for f in message.files if f.is_text)
    others = tuple(file for file in message.files if not file.is_text)
    text = "\n\n".join([message.text, *texts]).lstrip("\n")
    return msgspec.structs.replace(message, text=text, files=others)


class Cut(msgspec.Struct, frozen=True):
    """Where one member's view of a conversation begins, by the numbers of passages."""

    start: int = 0
    # Before this passage, tool use and files are left out.
    details_from: int = 0
    # The member's own data about what is left out, such as a summary.
    note: Any = None


class Passage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Messages of a conversation that belong together. A stored format.

    Attributes:
        private_to: The one member that sees it, if not all do.
        kind: An "aside" is a member's reply that was not the group's answer. A "joined" answer is
            made of asides, so members are not shown it again. A "cut" has no messages.
        tag: A run stores only the first passage that has this tag.
        number: Once it is stored, its place among all passages.
    """

    messages: tuple[Message, ...]
    private_to: str | None = None
    kind: Literal["aside", "joined", "cut"] | None = None
    tag: str | None = None
    cut: Cut | None = None
    number: int = 0


class ModelRequest(msgspec.Struct, frozen=True):
    """All that a model is given. `index` counts this agent's requests to it in this run."""

    agent: str
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[AnyTool] = ()
    output_schema: dict[str, Any] | None = None
    index: int = 0
    timeout: float = 120


class ModelReply(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reply of a model, and what it cost."""

    message: Message
    usage: Usage = msgspec.field(default_factory=Usage)
    cut_short: bool = False
    """Whether the token limit ended it. Its last call is then `cut_short` too."""
    replayed: bool = False
    """Whether it came from the journal, so that the model was not asked."""


ModelErrorKind = Literal["too_long", "no_credit", "bad_key", "refused", "unsupported_file"]


class ModelError(CoveyError):
    """A request to a model failed. Statuses that may pass, and no status at all, are retried.

    Args:
        message: What went wrong.
        status: The HTTP status, if there was one.
        retry_after: The seconds that the provider asked to be left alone.
        kind: Why the same request can never succeed, whatever the status. "too_long" is for a
            request that does not fit the model's window, and gives the code CONTEXT_OVERFLOW.
            "unsupported_file" gives UNSUPPORTED_FILE.
        usage: What the failed request cost. It counts towards the run's limits.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        kind: ModelErrorKind | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message or kind or f"HTTP {status}")
        self.status = status
        self.retry_after = retry_after
        self.kind = kind
        self.usage = usage

    @property
    def passing(self) -> bool:
        """Whether the same request may succeed later."""
        if self.kind is not None:
            return False
        return self.status is None or self.status in (408, 409, 425, 429) or self.status >= 500


# Takes a piece of text, and whether it is reasoning.
OnChunk = Callable[[str, bool], None]


@runtime_checkable
class LanguageModel(Protocol):
    """Any object with a `name` and this method can be an agent's model.

    It may also have `context_window`, the most tokens that it takes, or `None` if that is unknown.
    """

    @property
    def name(self) -> str:
        """How the record and error messages name it."""

    async def complete(self, request: ModelRequest, on_chunk: OnChunk) -> ModelReply:
        """Request one reply, without retrying.

        Args:
            request: The instructions, messages and tools.
            on_chunk: Call it with each piece of text as it comes, and whether that is reasoning.

        Returns:
            The whole reply.

        Raises:
            ModelError: The request failed. Its `status` decides whether it is tried again.
        """


class HostedModel(abc.ABC):
    """A model behind an address. All uses of one name there share a breaker and a rate limit."""

    name: str
    base_url: str | None

    @abc.abstractmethod
    def connect(self) -> AbstractAsyncContextManager[object]:
        """Check the model's settings, and keep its connections open while inside."""
