"""The route that serves the whole guild's metrics to Prometheus."""

from fastapi import APIRouter, Depends
from fastapi.responses import Response

from guild.api.operations import admin_of
from guild.core.extras import install_hint
from guild.gateway.caller import ThisGateway, require_operator
from guild.gateway.problems import Rejected

router = APIRouter(include_in_schema=False, dependencies=[Depends(require_operator)])


@router.get("/metrics")
async def scrape(gateway: ThisGateway) -> Response:
    try:
        from guild.telemetry import metrics
    except ModuleNotFoundError as error:
        raise Rejected(
            501, "not_installed", f"Metrics need {error.name}. Install it with: {install_hint('otel')}"
        ) from None
    await gateway.access.reach()
    guild = gateway.access.guild
    found = metrics.of_guild(guild.id, await admin_of(guild).status())
    return Response(metrics.render(found), media_type=metrics.CONTENT_TYPE)
