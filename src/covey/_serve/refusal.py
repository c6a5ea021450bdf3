"""A request that is not carried out."""

from covey._errors import CoveyError


class Refusal(CoveyError):
    """It has the HTTP status and the error code that say why."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
