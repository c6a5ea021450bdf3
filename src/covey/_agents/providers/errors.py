"""Whatever a provider's client raises, as a `ModelError` that says what to do."""

import re
import ssl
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
# Compatible servers have no code for it, and a gateway passes on another provider's words.
_TOO_LONG = re.compile(
    r"(?i)context (length|window|size|limit)|exceeds the available context"
    r"|(prompt|input) (is )?too long|maximum (model|prompt|allowed input) length"
    r"|input token count.{0,30}exceeds|`inputs` tokens.{0,30}must be <="
)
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
    says_too_long = _TOO_LONG.search(said)
    said = " ".join(said.split())[:300]
    if isinstance(error, errors.ModelHTTPError):
        status, what = error.status_code, f"HTTP {error.status_code} from {address}: {said}"
        if status in (400, 413, 422) and says_too_long:
            kind = kind or "too_long"
        elif status == 402:
            kind = kind or "no_credit"
        if kind is not None:
            return final_error(kind, what, status)
        if isinstance(error, errors.ModelNotFoundError):
            what = f"{what.rstrip('.')}. Check the model's name and the base_url."
        return ModelError(what, status=status, retry_after=error.retry_after)
    if kind is not None:
        return final_error(kind, f"{address}: {said}")
    if isinstance(error, errors.ModelConnectionError) and error.phase == "connect":
        if untrusted := _certificate_error_behind(error):
            return ModelError(
                f"cannot connect to {address}: its certificate is refused ({untrusted}). "
                "Check the address, or name the issuer's certificate in SSL_CERT_FILE"
            )
        return ModelError(f"cannot connect to {address}; check that its server is running")
    if isinstance(error, errors.ModelTimeoutError | httpx2.TimeoutException):
        return ModelError(f"{address} was silent for {timeout:g} s (model_timeout)")
    if isinstance(error, errors.UserError | errors.ModelRequestRejectedError):
        return ModelError(said, status=400)
    if isinstance(error, errors.ModelRateLimitError):
        return ModelError(f"{address}: {said}", status=429, retry_after=error.retry_after)
    # Some servers begin their stream before they look at the request.
    if says_too_long and getattr(error, "body", None):
        return final_error("too_long", f"{address}: {said}")
    return ModelError(f"the reply from {address} was broken: {said}")


def _certificate_error_behind(error: BaseException) -> str | None:
    seen, causes = set[int](), list[BaseException | None]([error])
    while causes:
        if (cause := causes.pop()) is not None and id(cause) not in seen:
            if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
                return cause.verify_message.rstrip(".")
            seen.add(id(cause))
            causes += cause.__cause__, cause.__context__
    return None


def blaming_files(error: ModelError, files: Sequence[File]) -> ModelError:
    """The same error, or one that names the files if it is about them.

    A body that is too large is a matter of its text only if it has no files.
    """
    if not files and error.kind is None and error.status == 413:
        return final_error("too_long", str(error), 413)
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
