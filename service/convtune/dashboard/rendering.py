"""From a template to a response, and from a failure to a page."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined

from convkernels.errors import ConvtuneError
from convkernels.problem import Parsed
from convtune.api import errors
from convtune.api.reading import query_of
from convtune.api.service import Service
from convtune.dashboard.formats import FILTERS

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def link(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


_templates = Environment(
    loader=PackageLoader("convtune.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= FILTERS
_templates.globals["link"] = link


def asked[Model: Parsed](request: Request, model: type[Model]) -> Model:
    """A form sends its empty fields too."""
    return model.parse({name: text for name, text in query_of(request).items() if text})


def render(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    def here(path: str = request.url.path, /, **changes: object) -> str:
        """This page's query with some parameters changed."""
        return link(path, **{**request.query_params, **changes})

    content = _templates.get_template(f"{template}.html").render(
        values,
        here=here,
        may_write=request.auth == "write",
        signed_in=Service.of(request).tokens.required,
    )
    return HTMLResponse(content, status, _HEADERS)


class PageRoute(APIRoute):
    """Answers a failure with a page, where the API would send JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explained(request: Request) -> Response:
            try:
                return await handle(request)
            except ConvtuneError as error:
                told = errors.document(error)
                if told.status == 500:
                    raise
                return render(request, "error", told.status, error=told)

        return explained
