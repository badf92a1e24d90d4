"""The exception tree."""

from typing import Literal, Self

from pydantic import ValidationError

RefusalCode = Literal["workspace_too_small", "attribute_mismatch", "no_algorithm"]


class ConvtuneError(Exception):
    """Base of every error that convtune raises on purpose."""


class InvalidProblem(ConvtuneError, ValueError):
    """Bad input, with the field at fault."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field = field
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}"

    @classmethod
    def of(cls, error: ValidationError) -> Self:
        """The first of pydantic's complaints. A misspelt field comes first: it causes others."""
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        path = [part for part in first["loc"] if isinstance(part, str)]
        raised = first.get("ctx", {}).get("error")
        if isinstance(raised, InvalidProblem):
            return cls(".".join([*path, raised.field]), raised.cause)
        cause = "unknown field" if first["type"] == "extra_forbidden" else raised or first["msg"]
        return cls(".".join(path) or "problem", str(cause))


class Refusal(ConvtuneError):
    """No algorithm meets a caller's constraints."""

    def __init__(
        self, code: RefusalCode, detail: str, minimum_workspace_bytes: int | None = None
    ) -> None:
        super().__init__(code, detail, minimum_workspace_bytes)
        self.code = code
        self.detail = detail
        self.minimum_workspace_bytes = minimum_workspace_bytes

    def __str__(self) -> str:
        return self.detail


class Unavailable(ConvtuneError):
    """An algorithm or variant does not apply to a problem, a device or a set of strides."""


class DeviceError(ConvtuneError):
    """A device cannot be used. The message names the fix."""


class DeviceLost(DeviceError):
    """A kernel faulted. The CUDA context is beyond repair, so the process has to be replaced."""


class TooLarge(ConvtuneError):
    """A problem needs more memory than the device has."""

    def __init__(self, needed_bytes: int, available_bytes: int) -> None:
        super().__init__(needed_bytes, available_bytes)
        self.needed_bytes = needed_bytes
        self.available_bytes = available_bytes

    def __str__(self) -> str:
        return (
            f"needs {self.needed_bytes / 2**30:,.1f} GiB of device memory, "
            f"and {self.available_bytes / 2**30:,.1f} GiB are available"
        )


class WrongResult(ConvtuneError):
    """A variant failed verification."""
