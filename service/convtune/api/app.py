"""The front end's layers, outermost first: access, cached answers, metrics, routes."""

from importlib.metadata import version
from warnings import catch_warnings

from fastapi.exceptions import FastAPIDeprecationWarning
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from convtune.api import errors, openapi, sign_in
from convtune.api.access import Access
from convtune.api.cache import CachedAnswers
from convtune.api.metrics import Metered
from convtune.api.routes import best, jobs, listings, probes, rules, run, transfer
from convtune.api.service import Service
from convtune.settings import Settings


def create_app(settings: Settings) -> ASGIApp:
    """Opens the database. The app needs its lifespan events, which keep its cache current."""
    # Imported here, because the dashboard's pages are built on this package.
    from convtune import dashboard

    service = Service(settings)
    # FastAPI's own /docs needs a CDN, which clusters often cannot reach. FastAPIOffline turns that
    # page off through deprecated parameters.
    with catch_warnings(action="ignore", category=FastAPIDeprecationWarning):
        app = FastAPIOffline(
            title="convtune",
            summary="Finds, remembers and runs the fastest correct algorithm for each convolution.",
            version=version("convtune"),
            lifespan=lambda _: service.running(),
            redoc_url=None,
            generate_unique_id_function=lambda route: route.name,
        )
    app.state.service = service
    for module in (best, jobs, run, listings, rules, transfer, probes, sign_in):
        app.include_router(module.router)
    dashboard.mount(app)
    errors.install(app)
    openapi.install(app)
    return Access(CachedAnswers(Metered(app, service.metrics), service.cache), service.tokens)
