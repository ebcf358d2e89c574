"""The operator's console: a page that holds no data, and the calls that fill it."""

import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query
from fastapi.responses import FileResponse, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from guild.admin import Admin
from guild.admin.dead_letters import as_data
from guild.admin.paging import Page
from guild.api.guild import Guild
from guild.api.operations import admin_of
from guild.client.dead_letters import DeadLetter
from guild.gateway.caller import ThisGateway, require_operator
from guild.gateway.pages import STATIC

_FLOW_ROWS, _TRAFFIC_ROWS, _DEAD_LETTERS = 500, 12, 20
_MOST_AT_ONCE = 500


class Selection(BaseModel):
    ids: list[str] = Field(max_length=_MOST_AT_ONCE)
    resume: bool = False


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
    return FileResponse(STATIC / "console" / "page.html")


@_calls.get("/overview")
async def overview(admin: _ThisAdmin) -> Response:
    status = await admin.status()
    whole = all(shard.reachable for shard in status.shards)  # If not, the status alone must get through.
    rows = await admin.recent(_FLOW_ROWS) if whole else []
    flows = {(row.sender.partition("/")[0], row.agent.partition("/")[0]) for row in rows if row.sender}
    flows |= {(sender, agent.id) for agent in status.agents for sender in agent.senders}
    letters = (await admin.newest_dead_letters(most=_DEAD_LETTERS)).items if whole else []
    return _json(
        {
            "status": status,
            "drawing": await admin.drawing(refresh=False),
            "flows": sorted(flows),
            "traffic": rows[-_TRAFFIC_ROWS:][::-1],
            "dead_letters": list(map(_listed, letters)),
        }
    )


@_calls.get("/trace")
async def trace(conversation: str, admin: _ThisAdmin) -> Response:
    return _json(await admin.trace(conversation))


@_calls.post("/cancel", status_code=204)
async def cancel_conversation(conversation: str, guild: _ThisGuild) -> None:
    await guild.cancel(conversation)


@_calls.get("/instances")
async def instances(admin: _ThisAdmin, agent: str, prefix: str = "", cursor: str | None = None) -> Response:
    return await _page(admin, await admin.instances(agent, prefix=prefix, cursor=cursor))


@_calls.get("/instance")
async def instance(admin: _ThisAdmin, id: str) -> Response:
    found = await admin.instance(id)
    state = None if found.state is None else _as_text(found.state)
    return _json({"state": state, "maps": found.maps, "waiting": found.waiting, "at": await admin.now()})


@_calls.get("/handlers")
async def handlers(
    admin: _ThisAdmin,
    agent: str | None = None,
    state: Literal["waiting", "parked"] | None = None,
    cursor: str | None = None,
) -> Response:
    return await _page(admin, await admin.handlers(agent=agent, state=state, cursor=cursor))


@_calls.get("/journal")
async def journal(admin: _ThisAdmin, id: str, cursor: str | None = None) -> Response:
    return await _page(admin, await admin.journal(id, cursor=cursor))


@_calls.get("/dead")
async def dead_letters(
    admin: _ThisAdmin,
    agent: str | None = None,
    reason: str | None = None,
    cursor: str | None = None,
    limit: Annotated[int, Query(ge=1, le=_MOST_AT_ONCE)] = 50,
) -> Response:
    page = await admin.newest_dead_letters(agent=agent, reason=reason, cursor=cursor, most=limit)
    found = await admin.dead_counts()
    listed = Page(list(map(_listed, page.items)), page.next)
    return await _page(admin, listed, counts=found.counts, counted_all=found.counted_all)


@_calls.post("/dead/retry")
async def retry_selection(selection: Selection, admin: _ThisAdmin) -> Response:
    return _json(await admin.retry_dead(selection.ids, resume=selection.resume))


@_calls.post("/dead/discard")
async def discard_selection(selection: Selection, admin: _ThisAdmin) -> Response:
    return _json(await admin.discard_dead(selection.ids))


@_calls.get("/dead/{letter_id}")
async def dead_letter(letter_id: str, admin: _ThisAdmin) -> Response:
    letter = await admin.dead_letter(letter_id)
    return _json(as_data(letter) | {"payload": _as_text(letter.payload)})


@_calls.post("/dead/{letter_id}/retry", status_code=204)
async def retry_dead(letter_id: str, guild: _ThisGuild) -> None:
    await guild.retry_dead(letter_id)


@_calls.delete("/dead/{letter_id}", status_code=204)
async def discard_dead(letter_id: str, guild: _ThisGuild) -> None:
    await guild.discard_dead(letter_id)


def _listed(letter: DeadLetter) -> dict[str, Any]:
    return as_data(letter) | {"payload": None}


def _as_text(data: object) -> str:
    """JavaScript would round the large numbers of JSON data."""
    return json.dumps(data, indent=2, ensure_ascii=False)


async def _page(admin: Admin, page: Page[Any], **more: object) -> Response:
    return _json({"items": page.items, "next": page.next, "at": await admin.now(), **more})


def _json(data: object) -> Response:
    return Response(to_json(data), media_type="application/json")


router.include_router(_calls)
