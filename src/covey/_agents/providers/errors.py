"""Whatever a provider's client raises, as a `ModelError` that says what to do."""

import re
from collections.abc import Sequence
from typing import Any

import httpx2
from pydantic_ai import exceptions as errors
from pydantic_ai.messages import ModelResponse

from covey._errors import describe
from covey._runtime import File, ModelError, ModelErrorKind

_ADVICE: dict[ModelErrorKind, str] = {
    "too_long": "Send less: shorten its instructions, its tools or the message.",
    "no_credit": "The account is out of credit or quota. Add some, or use another model.",
    "bad_key": "Check the API key, and that it may use this model.",
    "unsupported_file": "Use a model that takes such files, or send its content as text.",
    "refused": "The same request would be refused again. Reword it, or use another model.",
}
_KINDS: dict[type[Exception], ModelErrorKind] = {
    errors.ModelContextWindowExceededError: "too_long",
    errors.ModelQuotaExceededError: "no_credit",
    errors.ModelAuthenticationError: "bad_key",
    errors.ContentFilterError: "refused",
}
# How llama.cpp, LM Studio and Ollama say it, with no code that pydantic-ai knows.
_TOO_LONG = ("exceeds the available context", "context length", "context window")
# No provider has a code for a file that its model cannot take. A refusal that uses one of these
# words, of a request that has a file, is taken to be about that.
_ABOUT_FILES = re.compile(
    r"(?i)image|vision|multi-?modal|\bpdf|document|\bfiles?\b|file_data|media.type|mime"
    r"|content.{0,30}(must be|expected).{0,12}string"
)
_REASONS = ("refusal", "block_reason", "finish_reason")


def final_error(kind: ModelErrorKind, what: str, status: int = 400) -> ModelError:
    return ModelError(f"{what.rstrip('.')}. {_ADVICE[kind]}", status=status, kind=kind)


def refusal_in(response: ModelResponse) -> ModelError:
    details = response.provider_details or {}
    reason = next((f" ({details[key]!s:.300})" for key in _REASONS if details.get(key)), "")
    return final_error("refused", f"the model or its content filter refused{reason}")


def explain(error: Exception, address: str, key: str | None, timeout: float) -> ModelError:
    """The key is taken out of the message, since some servers quote it."""
    kind = next((kind for cause, kind in _KINDS.items() if isinstance(error, cause)), None)
    said = _message_in(getattr(error, "body", None)) or describe(error)
    if key is not None and key != "none":
        said = said.replace(key, "[key]")
    said = " ".join(said.split())[:300]
    if isinstance(error, errors.ModelHTTPError):
        status, what = error.status_code, f"HTTP {error.status_code} from {address}: {said}"
        if status in (400, 413) and any(words in said.lower() for words in _TOO_LONG):
            kind = kind or "too_long"
        if kind is not None:
            return final_error(kind, what, status)
        if isinstance(error, errors.ModelNotFoundError):
            what = f"{what.rstrip('.')}. Check the model's name and the base_url."
        return ModelError(what, status=status, retry_after=error.retry_after)
    if kind is not None:
        return final_error(kind, f"{address}: {said}")
    if isinstance(error, errors.ModelConnectionError) and error.phase == "connect":
        return ModelError(f"cannot connect to {address}; check that its server is running")
    if isinstance(error, errors.ModelTimeoutError | httpx2.TimeoutException):
        return ModelError(f"{address} was silent for {timeout:g} s (model_timeout)")
    if isinstance(error, errors.UserError | errors.ModelRequestRejectedError):
        return ModelError(said, status=400)
    if isinstance(error, errors.ModelRateLimitError):
        return ModelError(f"{address}: {said}", status=429, retry_after=error.retry_after)
    return ModelError(f"the reply from {address} was broken: {said}")


def blaming_files(error: ModelError, files: Sequence[File]) -> ModelError:
    """The same error, or one that names the files if it is about them."""
    if files and error.kind is None and error.status in (400, 404, 415, 422, 500):
        if _ABOUT_FILES.search(str(error).rpartition("://")[2].partition(": ")[2] or str(error)):
            return unsupported(files, f": {error}")
    return error


def unsupported(files: Sequence[File], why: str = "") -> ModelError:
    return final_error("unsupported_file", f"it cannot take {', '.join(map(str, files))}{why}")


def _message_in(body: Any) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    return str(body or "")
