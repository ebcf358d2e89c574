"""Serves /openapi.json, with a typed path for each message that a service could send."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse

from guild.core.directory import Directory, HandlerInfo
from guild.gateway.caller import ThisGateway
from guild.gateway.doors.payloads import handlers_for, subscribed_handlers
from guild.gateway.problems import Rejected

_Json = dict[str, Any]

router = APIRouter(include_in_schema=False)


async def _directory_of(gateway: ThisGateway) -> Directory:
    """While Redis is away, the routes that do not depend on the agents are still described."""
    with suppress(Rejected):
        return await gateway.access.reach()
    return Directory()


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
def description(request: Request, directory: Annotated[Directory, Depends(_directory_of)]) -> JSONResponse:
    """A plain function, so that a large guild's description is written in a thread."""
    document = deepcopy(request.app.openapi())
    for template, path, handlers in _typed_paths(directory):
        _add_path(document, template, path, handlers)
    if root := request.scope.get("root_path", "").rstrip("/"):
        document["servers"] = [{"url": root}]
    return JSONResponse(document)


def _typed_paths(directory: Directory) -> Iterator[tuple[str, str, list[HandlerInfo]]]:
    for agent in directory:
        for verb in () if agent.proxy else ("send", "ask"):
            for name, handlers in _by_type(handlers_for(agent, verb)).items():
                yield f"/v1/agents/{{agent}}/{verb}/{{type}}", f"agents/{agent.id}/{verb}/{name}", handlers
    for topic in sorted(
        {each.topic for agent in directory for each in agent.topics if "*" not in each.topic}
    ):
        subscribed = [handler for handlers in subscribed_handlers(directory, topic) for handler in handlers]
        for name, handlers in _by_type(subscribed).items():
            yield "/v1/topics/{topic}/{type}", f"topics/{topic}/{name}", handlers


def _by_type(handlers: Iterable[HandlerInfo]) -> dict[str, list[HandlerInfo]]:
    grouped = defaultdict(list)
    for handler in handlers:
        if handler.type != "*":
            grouped[handler.type].append(handler)
    return grouped


def _add_path(document: _Json, template: str, path: str, handlers: list[HandlerInfo]) -> None:
    operation = deepcopy(document["paths"][template]["post"])
    name, first = path.partition("/")[2].replace("/", "."), handlers[0]
    operation["operationId"] = path.replace("/", ".")
    operation["summary"] += f" {first.type}"
    operation["description"] = first.description or operation["description"]
    operation["parameters"] = [each for each in operation["parameters"] if each["in"] != "path"]
    operation["requestBody"] = {"required": True, "content": _content(document, name, [first.json_schema])}
    if answer := operation["responses"].get("200"):
        answer["content"] = _content(document, f"{name}.answer", [each.answer_schema for each in handlers])
    document["paths"][f"/v1/{path}"] = {"post": operation}


def _content(document: _Json, name: str, schemas: list[_Json]) -> _Json:
    """Put the schemas among the components. Their names start with `name`, since classes may share theirs."""
    components, options = document["components"]["schemas"], []
    for number, text in enumerate(dict.fromkeys(map(json.dumps, schemas))):
        own = f"{name}{number or ''}"
        components[own] = json.loads(text.replace('"#/$defs/', f'"#/components/schemas/{own}.'))
        components |= {f"{own}.{part}": each for part, each in components[own].pop("$defs", {}).items()}
        options.append({"$ref": f"#/components/schemas/{own}"})
    return {"application/json": {"schema": {"anyOf": options} if options[1:] else options[0]}}
