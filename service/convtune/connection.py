"""HTTP to a convtune service: time-outs, retries, and its errors as exceptions."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import IO, Any, cast, get_args
from urllib.parse import urlencode

import urllib3
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from urllib3.exceptions import HTTPError, MaxRetryError

from convkernels.errors import ConvtuneError, InvalidProblem, Refusal, RefusalCode
from convtune.schemas.responses import Error

CONNECT_TIMEOUT_S = 5.0
MAX_RETRY_AFTER_S = 60


class ServiceError(ConvtuneError):
    """The service failed or turned a request down. `code` is that of its error document."""

    def __init__(self, detail: str, code: str = "", status: int | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.status = status


class Unreachable(ServiceError):
    """No answer came, even after retries."""


def exception_for(error: Error) -> ConvtuneError:
    if error.code in get_args(RefusalCode):
        return Refusal(cast(RefusalCode, error.code), error.detail, error.minimum_workspace_bytes)
    if error.status == 422:
        field = error.field or error.code.removeprefix("invalid_")
        return InvalidProblem(field, error.detail.removeprefix(f"{field}: "))
    return ServiceError(error.detail, error.code, error.status)


class Connection:
    """A pool of connections to one service. Threads may share it."""

    def __init__(self, server: str, token: str | None, timeout_s: float, retries: int) -> None:
        try:
            url = urllib3.util.parse_url(server if "://" in server else f"http://{server}")
        except HTTPError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
            raise InvalidProblem("server", "must be a URL such as http://127.0.0.1:8000")
        if token and not (token.isascii() and token.isprintable()):
            raise InvalidProblem("token", "must be printable ASCII")
        self.url = url.url.rstrip("/")
        self._timeout_s = timeout_s
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Every call may be repeated: jobs share tasks, and pins, bans and imports merge.
        policy = urllib3.Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=(429, 502, 503, 504),
            raise_on_status=False,
            backoff_factor=0.2,
            backoff_jitter=0.2,
            backoff_max=10,
            retry_after_max=MAX_RETRY_AFTER_S,
        )
        self._pool = urllib3.PoolManager(retries=policy, maxsize=8, blocksize=2**20)

    def close(self) -> None:
        self._pool.clear()

    def call[Model: BaseModel](
        self,
        model: type[Model],
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Any = None,
        wait_s: float = 0,
    ) -> Model:
        """JSON in and out."""
        content = None if body is None else to_json(body)
        with self.send(method, path, query, content, wait_s=wait_s) as response:
            return self.parse(model, response)

    def parse[Model: BaseModel](
        self, model: type[Model], response: urllib3.BaseHTTPResponse
    ) -> Model:
        try:
            return model.model_validate_json(response.data)
        except ValidationError:
            detail = f"{self.url} answered {response.status}, but not as a convtune service does"
            raise ServiceError(detail, status=response.status) from None

    @contextmanager
    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        content: bytes | list[memoryview] | IO[bytes] | None = None,
        content_type: str = "application/json",
        wait_s: float = 0,
        stream: bool = False,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """A successful response. `wait_s` is how long the service may take on top of the usual."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        headers = self._headers | ({} if content is None else {"Content-Type": content_type})
        if isinstance(content, list):  # Else urllib3 copies each part into a chunk.
            headers["Content-Length"] = str(sum(map(len, content)))
        try:
            response = self._pool.urlopen(
                method,
                self.url + path + (f"?{urlencode(given)}" if given else ""),
                body=content,
                headers=headers,
                timeout=urllib3.Timeout(
                    connect=min(self._timeout_s, CONNECT_TIMEOUT_S), read=self._timeout_s + wait_s
                ),
                redirect=False,
                preload_content=not stream,
            )
            with closing(response):
                if response.status >= 300:
                    raise exception_for(self.parse(Error, response))
                yield response
        except HTTPError as error:
            reason = error.reason or error if isinstance(error, MaxRetryError) else error
            raise Unreachable(f"no answer from {self.url}: {reason.__cause__ or reason}") from error
