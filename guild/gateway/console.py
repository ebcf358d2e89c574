"""The operator's console: a page that holds no data, and the calls that fill it."""

import json
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import FileResponse, Response
from pydantic_core import to_json

from guild.admin import Admin
from guild.admin.dead_letters import as_data
from guild.api.guild import Guild
from guild.api.operations import admin_of
from guild.gateway.caller import ThisGateway, require_operator
from guild.gateway.pages import STATIC

_FLOW_ROWS, _TRAFFIC_ROWS, _DEAD_LETTERS = 500, 12, 20


async def _guild_of(gateway: ThisGateway) -> Guild:
    await gateway.access.reach()
    return gateway.access.guild


_ThisGuild = Annotated[Guild, Depends(_guild_of)]


async def _admin_of(guild: _ThisGuild) -> Admin:
    return admin_of(guild)


_ThisAdmin = Annotated[Admin, Depends(_admin_of)]

# Only the page calls these, so they are no part of the gateway's API.
router = APIRouter(include_in_schema=False)
_calls = APIRouter(prefix="/console", dependencies=[Depends(require_operator)])


@router.get("/console")
async def console_page() -> FileResponse:
    """Open to all, because a browser cannot send a token when it loads a page."""
    return FileResponse(STATIC / "console.html")


@_calls.get("/overview")
async def overview(admin: _ThisAdmin) -> Response:
    rows = await admin.recent(_FLOW_ROWS)
    flows = {(row.sender.partition("/")[0], row.agent.partition("/")[0]) for row in rows if row.sender}
    status = await admin.status()
    flows |= {(sender, agent.id) for agent in status.agents for sender in agent.senders}
    letters = (await admin.newest_dead_letters(most=_DEAD_LETTERS)).items
    return _json(
        {
            "status": status,
            "drawing": await admin.drawing(),
            "flows": sorted(flows),
            "traffic": rows[-_TRAFFIC_ROWS:][::-1],
            "dead_letters": [as_data(letter) | {"payload": None} for letter in letters],
        }
    )


@_calls.get("/trace")
async def trace(conversation: str, admin: _ThisAdmin) -> Response:
    return _json(await admin.trace(conversation))


@_calls.post("/cancel", status_code=204)
async def cancel_conversation(conversation: str, guild: _ThisGuild) -> None:
    await guild.cancel(conversation)


@_calls.get("/dead/{letter_id}")
async def dead_letter(letter_id: str, admin: _ThisAdmin) -> Response:
    letter = await admin.dead_letter(letter_id)
    # As text, because JavaScript would round its large numbers.
    return _json(as_data(letter) | {"payload": json.dumps(letter.payload, indent=2, ensure_ascii=False)})


@_calls.post("/dead/{letter_id}/retry", status_code=204)
async def retry_dead(letter_id: str, guild: _ThisGuild) -> None:
    await guild.retry_dead(letter_id)


@_calls.delete("/dead/{letter_id}", status_code=204)
async def discard_dead(letter_id: str, guild: _ThisGuild) -> None:
    await guild.discard_dead(letter_id)


def _json(data: object) -> Response:
    return Response(to_json(data), media_type="application/json")


router.include_router(_calls)
