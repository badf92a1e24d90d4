"""Who may call what. It is the outermost layer, so that it covers cached answers too."""

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from convtune.api import errors, sign_in
from convtune.api.errors import Rejected
from convtune.api.tokens import Right, Tokens
from convtune.settings import is_loopback

_PUBLIC = ("/healthz", "/readyz", sign_in.SIGN_IN, sign_in.SIGN_OUT)


class Access:
    """Leaves the caller's right in `request.auth`.

    A browser sends a page's requests anywhere, cookies included. So a request without a Bearer
    token must not come from another origin. Where there is no token at all it must also name a
    loopback host, or a foreign page could point its own name at this machine and be "same origin".
    """

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            scope["auth"] = right = self._right(scope)
            if right != "write" and not (right and _reads(scope)) and scope["path"] not in _PUBLIC:
                raise _denial(right)
        except Rejected as error:
            challenge = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
            accepted = HTTPConnection(scope).headers.get("accept", "")
            if challenge and scope["method"] == "GET" and "text/html" in accepted:
                asked = f"{scope['path']}?{scope['query_string'].decode('latin-1')}"
                return await sign_in.page(asked.removesuffix("?"))(scope, receive, send)
            return await errors.response(error, challenge)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _right(self, scope: Scope) -> Right | None:
        headers = dict(scope["headers"])
        bearer = headers.get(b"authorization", b"")
        if self._tokens.required and bearer[:7].lower() == b"bearer ":
            return self._tokens.right_of(bearer[7:].strip())
        host, origin = headers.get(b"host", b"").lower(), headers.get(b"origin")
        if not self._tokens.required and not _names_loopback(host.decode("latin-1")):
            detail = "without CONVTUNE_TOKEN the service answers only to localhost and 127.0.0.1"
            raise Rejected(403, "foreign_host", detail)
        # Behind a proxy that rewrites Host, only the browser knows that the origin is ours.
        own = origin is None or headers.get(b"sec-fetch-site") == b"same-origin"
        if not own and origin not in (b"http://" + host, b"https://" + host):
            raise Rejected(403, "foreign_origin", "pages of other origins may not call the service")
        if not self._tokens.required:
            return "write"
        cookie = HTTPConnection(scope).cookies.get(sign_in.COOKIE, "")
        return self._tokens.right_of(cookie.encode(), session=True)


def _names_loopback(host: str) -> bool:
    name, colon, port = host.rpartition(":")
    name = (name if colon and port.isdigit() else host).strip("[]")
    return name == "127.0.0.1" or is_loopback(name)  # Parsing an address is slow.


def _reads(scope: Scope) -> bool:
    method = scope["method"]
    return method in ("GET", "HEAD") or (method, scope["path"]) == ("POST", "/best")


def _denial(right: Right | None) -> Rejected:
    if right:
        return Rejected(403, "forbidden", "the read token may only read; this needs CONVTUNE_TOKEN")
    return Rejected(401, "unauthorized", "send a valid token as `Authorization: Bearer TOKEN`")
