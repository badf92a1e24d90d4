"""The pins and bans in force."""

from fastapi import APIRouter, Request, Response

from convtune.api.routes.rules import RuleFilter
from convtune.api.service import Service
from convtune.dashboard.rendering import PageRoute, asked, render

router = APIRouter(route_class=PageRoute)


@router.get("/ui/rules")
def rules(request: Request) -> Response:
    store, wanted = Service.of(request).store, asked(request, RuleFilter)
    found = store.rules.pins(wanted.device, wanted.first_id(), wanted.limit + 1)
    pins = found[: wanted.limit]
    return render(
        request,
        "rules",
        bans=store.rules.bans(wanted.device),
        pins=pins,
        after=wanted.after,
        later=pins[-1].id if len(found) > len(pins) else None,
    )
