"""The routes that need no sign-in: the chat page and the health probes."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse
from pydantic import BaseModel

from guild.gateway.caller import ThisGateway
from guild.gateway.identity import SignInKind
from guild.gateway.problems import Problem

STATIC = Path(__file__).with_name("static")

router = APIRouter()


class About(BaseModel):
    name: str
    sign_in: SignInKind


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def chat_page() -> FileResponse:
    return FileResponse(STATIC / "chat" / "index.html")


@router.get("/about")
async def about(gateway: ThisGateway) -> About:
    """What a page must know before anybody has signed in."""
    return About(name=gateway.access.guild.name, sign_in=gateway.sign_in.kind)


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process is alive. A restart would not bring Redis back, so this does not ask it."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", responses={503: {"model": Problem, "description": "Redis is away"}})
async def readyz(gateway: ThisGateway) -> dict[str, str]:
    """Redis answers. Workers need not be running, since messages wait for them."""
    await gateway.access.reach()
    return {"status": "ok"}
