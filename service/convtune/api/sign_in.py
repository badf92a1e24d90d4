"""How a browser, which cannot send a Bearer header, trades a token for a cookie."""

import re
from html import escape
from pathlib import Path
from string import Template
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from convtune.api.reading import read_body
from convtune.api.service import Service
from convtune.api.tokens import session_of

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"
COOKIE = "convtune_session"
MAX_FORM_BYTES = 2**16

_PAGE = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
)

router = APIRouter(include_in_schema=False)


def page(destination: str, complaint: str = "") -> Response:
    content = _PAGE.substitute(destination=escape(destination), complaint=complaint)
    headers = {"WWW-Authenticate": "Bearer", "Content-Security-Policy": _POLICY}
    return HTMLResponse(content, 401, headers)


@router.post(SIGN_IN)
async def sign_in(request: Request) -> Response:
    form = parse_qs((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace"))
    token = form.get("token", [""])[0].strip().encode()
    destination = form.get("destination", [""])[0]
    if not re.match(r"/\w", destination):  # `//host` and `/\host` lead to other sites.
        destination = "/"
    if not Service.of(request).tokens.right_of(token):
        return page(destination, "That is not one of this service's tokens.")
    response = RedirectResponse(destination, 303)
    secure = request.url.scheme == "https"
    response.set_cookie(COOKIE, session_of(token), httponly=True, secure=secure)
    return response


@router.post(SIGN_OUT)
async def sign_out() -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(COOKIE)
    return response
