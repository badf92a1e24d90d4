"""The dashboard: pages rendered on the server, whose buttons call the public API."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles

from convtune.dashboard.pages import jobs, overview, problem, results, rules, submit

__all__ = ["mount"]


class _Assets(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        """Revalidated at each use, so that an upgrade never meets the scripts of the last one."""
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def mount(app: FastAPI) -> None:
    """Serve the pages at `/` and under `/ui`."""
    for module in (overview, results, problem, jobs, rules, submit):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/ui/static", _Assets(directory=Path(__file__).with_name("static")))
