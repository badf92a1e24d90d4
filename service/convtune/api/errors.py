"""Every failure as an RFC 9457 document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from convkernels.errors import ConvtuneError, InvalidProblem, Refusal
from convtune.schemas.responses import Error
from convtune.store import DatabaseDown, InvalidImport, QueueFull, UnknownDevice, UnknownVersions
from convtune.worker.link import NoWorker

PROBLEM_JSON = "application/problem+json"
RETRY_AFTER_S = 2
MAX_TEXT = 2000

log = logging.getLogger(__name__)


class Rejected(ConvtuneError):
    """A request that is turned down with a status and a code of its own."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


def not_found(kind: str, id: object) -> Rejected:
    return Rejected(404, "not_found", f"there is no {kind} {id!r:.60}")


def too_large(detail: str) -> Rejected:
    return Rejected(413, "too_large", detail)


_KINDS: dict[type[Exception], tuple[int, str, str | None]] = {
    UnknownDevice: (422, "invalid_problem", "device"),
    UnknownVersions: (422, "invalid_problem", "versions"),
    InvalidImport: (422, "invalid_import", None),
    QueueFull: (429, "queue_full", None),
    NoWorker: (503, "no_worker", None),
}


def document(error: Exception) -> Error:
    field, least = None, None
    detail = str(error)
    match error:
        case InvalidProblem():
            status, code, field = 422, "invalid_problem", error.field[:MAX_TEXT]
        case Refusal():
            status, code, least = 409, error.code, error.minimum_workspace_bytes
        case Rejected():
            status, code = error.status, error.code
        case RequestValidationError():
            first = error.errors()[0]
            return document(InvalidProblem(str(first["loc"][-1]), first["msg"]))
        case HTTPException():
            status, code = error.status_code, HTTPStatus(error.status_code).name.lower()
            detail = error.detail
        case ClientDisconnect():
            status, code, detail = 400, "disconnected", "the request ended early"
        case DatabaseDown():  # The driver's own words name hosts and users.
            status, code, detail = 503, "database_down", "the database does not answer"
        case _ if type(error) in _KINDS:
            status, code, field = _KINDS[type(error)]
        case _:
            status, code, detail = 500, "internal_error", "the service's log has the cause"
    return Error(
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=detail[:MAX_TEXT],
        field=field,
        minimum_workspace_bytes=least,
    )


def response(error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    told = document(error)
    retry = {"Retry-After": str(RETRY_AFTER_S)} if told.status in (429, 503) else {}
    content = told.model_dump_json(exclude_none=True)
    return Response(content, told.status, {**retry, **(headers or {})}, PROBLEM_JSON)


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        answer = response(error, error.headers if isinstance(error, HTTPException) else None)
        if answer.status_code == 500 and isinstance(error, ConvtuneError):
            log.error("request failed", exc_info=error, extra={"path": request.url.path})
        return answer

    # Starlette raises again after the handler for Exception, and so the server logs that one.
    for kind in (ConvtuneError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
