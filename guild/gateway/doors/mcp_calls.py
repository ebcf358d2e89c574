"""One call of an MCP tool, in any protocol version. The client keeps its position, and Redis the rest."""

import json
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from mcp import MCPError, types
from pydantic import BaseModel

from guild.client.calls import Call, Outcome, ask_again
from guild.core.errors import DefinitionError, GuildError, InvalidMessage, QuestionClosed, UnknownAgent
from guild.core.ids import derive_id
from guild.core.outcomes import FAILURE, Chunk
from guild.core.users import Question
from guild.gateway.doors.exchange import Exchange
from guild.gateway.doors.mcp_forms import answer_in
from guild.gateway.doors.mcp_results import result_of
from guild.gateway.doors.mcp_tools import Tool, find_tools
from guild.gateway.problems import problem_for


class Position(BaseModel):
    """How far a client has followed a call.

    It needs no secret key, which gateways may not share: a ticket names only a call of whoever presents it.
    The checksum turns away one that was damaged, or given to another user, who would otherwise wait in vain.
    """

    ticket: str
    cursor: str | None = None
    progress: int = 0
    request_id: types.RequestId | None = None
    """This and the rest are for the earlier protocol, whose client resumes with nothing but the position."""
    progress_token: types.ProgressToken | None = None

    @classmethod
    def new(cls, label: str | None = None) -> Self:
        return cls(ticket=f"{label or secrets.token_hex(8)}.{secrets.token_hex(8)}")

    def write(self, user_id: str) -> str:
        written = urlsafe_b64encode(self.model_dump_json(exclude_defaults=True).encode()).decode()
        return f"{written}.{_checksum(user_id, written)}"

    @classmethod
    def read(cls, text: str, user_id: str) -> Self | None:
        written, _, checksum = text.partition(".")
        with suppress(ValueError):
            if checksum == _checksum(user_id, written):
                return cls.model_validate_json(urlsafe_b64decode(written))
        return None


def _checksum(user_id: str, written: str) -> str:
    return derive_id(f"{user_id!r} {written}")[:12]


@contextmanager
def as_mcp_errors() -> Iterator[None]:
    try:
        yield
    except GuildError as error:
        problem = problem_for(error)
        code = types.INVALID_PARAMS if problem.status < 500 else types.INTERNAL_ERROR
        raise MCPError(code, problem.detail, problem.model_dump(exclude_none=True)) from None


async def tools_of(exchange: Exchange) -> dict[str, Tool]:
    listed = (await exchange.caller.gateway.access.doors()).mcp_tools
    try:
        return find_tools(listed, exchange.caller.directory)
    except (DefinitionError, UnknownAgent) as error:
        raise MCPError(types.INTERNAL_ERROR, f"gateway.mcp_tools is wrong: {error}") from None


class ToolCall:
    def __init__(self, exchange: Exchange, position: Position) -> None:
        self.position = position
        self._exchange = exchange
        self._user = exchange.caller.user
        self._call = Call(self._user, position.ticket)

    @property
    def state(self) -> str:
        return self.position.write(self._user.id)

    async def start(self, params: types.CallToolRequestParams) -> None:
        tool = (await tools_of(self._exchange)).get(params.name)
        if tool is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name[:100]!r}. List the tools.")
        self.position.cursor = await self._call.events(None).start()
        message = tool.message(params.arguments or {}, self._user.id)
        await self._call.send(tool.target, message, self._exchange.caller.gateway.limits.tool_timeout)

    async def follow(self, *, may_ask: bool) -> AsyncIterator[Chunk | Question | types.CallToolResult]:
        """It moves the position along. It ends with no result if the gateway stops or the token expires."""
        async for event, cursor in self._exchange.while_welcome(self._call.events(self.position.cursor)):
            self.position.cursor = cursor
            if isinstance(event, Outcome):
                if event.name == FAILURE and json.loads(event.body)["kind"] == "timeout":
                    await self.cancel()  # Otherwise its instance stays busy with it.
                yield result_of(event, self._call.conversation_id)
                return
            if isinstance(event, Chunk):
                self.position.progress += 1
                yield event
            elif any(event.id == question.id for question in await self.questions()):
                if not may_ask:
                    await self.cancel()
                    raise MCPError(
                        types.MISSING_REQUIRED_CLIENT_CAPABILITY,
                        "The tool has a question, and was cancelled. Use a client that has form elicitation.",
                        {"requiredCapabilities": {"elicitation": {"form": {}}}},
                    )
                yield event

    async def questions(self) -> list[Question]:
        return [
            each
            for each in await self._user.questions()
            if each.conversation_id == self._call.conversation_id
        ]

    async def answer(self, question: Question, response: object) -> None:
        """A question whose answer is missing or does not fit comes to `follow` again."""
        if not isinstance(response, types.ElicitResult):
            return await ask_again(self._user, question)
        try:
            if response.action == "accept":
                await self._user.answer(question.id, answer_in(response.content or {}, question))
            elif response.action == "decline" and question.schema.get("type") == "boolean":
                await self._user.answer(question.id, False)
            else:
                await self.cancel()
        except InvalidMessage as error:
            await ask_again(self._user, question, str(error))
        except QuestionClosed:
            pass  # The user has answered it elsewhere.
        return None

    async def cancel(self) -> None:
        await self._exchange.caller.gateway.access.guild.cancel(self._call.conversation_id)


def has_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """A client that names no mode of elicitation has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)
