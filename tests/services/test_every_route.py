"""Who gets what, on every route of the gateway. A new route needs a row in `TABLE`."""

from urllib.parse import quote

import pytest
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount, WebSocketRoute
from websockets.exceptions import InvalidStatus

from guild.core.threads import thread_key
from guild.gateway import create_app
from tests.services.shop import service, shop
from tests.support.gateways import PATIENCE, SECRET, bearer
from tests.support.waiting import eventually

# The services have Alice's name, which must gain them nothing.
CALLERS = {
    "nobody": {},
    "alice": bearer("alice"),
    "bob": bearer("bob"),
    "wrong scope": service("agent:other", "topic:other", name="alice"),
    "right scope": service(name="alice"),
    "operator": bearer("root", operator=True),
}


def anybody(status=200):
    return dict.fromkeys(CALLERS, status)


def only(status, *callers):
    return anybody(403) | {"nobody": 401} | dict.fromkeys(callers, status)


def users(status=200, **exceptions):
    return only(status, "alice", "bob", "operator") | exceptions


def operators(status=200):
    return only(status, "operator")


def services(status):
    return only(status, "right scope")


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


RUN = {"threadId": "ui", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "hi"}]}

# A route, what is put in for its parameters or after it, a body, and each caller's status.
# Alice has a thread `t` with an open question, and the rows that would end them come last.
TABLE = [
    ("GET /", "", None, anybody()),
    ("HEAD /", "", None, anybody()),
    ("GET /static", "/base.css", None, anybody()),
    ("GET /about", "", None, anybody()),
    ("GET /healthz", "", None, anybody()),
    ("HEAD /healthz", "", None, anybody()),
    ("GET /readyz", "", None, anybody()),
    ("HEAD /readyz", "", None, anybody()),
    ("GET /openapi.json", "", None, anybody()),
    ("HEAD /openapi.json", "", None, anybody()),
    ("GET /console", "", None, anybody()),
    ("GET /.well-known/agent-card.json", "", None, anybody()),
    ("POST /hooks/{name}", "/hooks/payments", {"amount": 1}, anybody(401)),
    ("POST /v1/agents/{agent}/send/{type}", "/v1/agents/order/send/Place", {"n": 1}, services(202)),
    ("POST /v1/agents/{agent}/ask/{type}", "/v1/agents/order/ask/Status", {}, services(200)),
    ("POST /v1/topics/{topic}/{type}", "/v1/topics/fees.paid/Settled", {"amount": 1}, services(202)),
    ("GET /metrics", "", None, operators()),
    ("GET /console/overview", "", None, operators()),
    ("GET /console/trace", "?conversation=CONVERSATION", None, operators()),
    ("POST /console/cancel", "?conversation=another", None, operators(204)),
    ("GET /console/instances", "?agent=desk", None, operators()),
    ("GET /console/instance", f"?id=user_proxy/{quote(thread_key('alice', 't'))}", None, operators()),
    ("GET /console/handlers", "", None, operators()),
    ("GET /console/journal", "?id=none", None, operators(404)),
    ("GET /console/dead", "", None, operators()),
    ("POST /console/dead/retry", "", {"ids": []}, operators()),
    ("POST /console/dead/discard", "", {"ids": []}, operators()),
    ("GET /console/dead/{letter_id}", "/console/dead/1-0", None, operators(404)),
    ("POST /console/dead/{letter_id}/retry", "/console/dead/1-0/retry", None, operators(404)),
    ("DELETE /console/dead/{letter_id}", "/console/dead/1-0", None, operators(404)),
    ("POST /mcp", "", rpc("tools/list"), users()),
    ("POST /a2a", "", rpc("ListTasks"), users()),
    ("POST /a2a/", "", rpc("ListTasks", contextId="t", historyLength=10), users()),
    ("POST /agui", "", RUN, users()),
    ("WS /v1/ws", "", None, users(101)),
    ("GET /v1/events", "?after=0", None, users()),
    ("GET /v1/me", "?thread=t", None, users()),
    ("GET /v1/agents", "", None, users()),
    ("GET /v1/limits", "", None, users()),
    ("GET /v1/history", "?thread=t", None, users()),
    ("GET /v1/transcript", "?thread=t", None, users()),
    ("GET /v1/threads", "", None, users()),
    ("GET /v1/questions", "", None, users()),
    ("POST /v1/chat", "", {"content": "hi", "thread": "t"}, users(202)),
    ("PATCH /v1/threads/{id:path}", "/v1/threads/t", {"title": "Mine"}, users(204)),
    ("POST /v1/questions/{id}", "/v1/questions/QUESTION", {"value": True}, users(404, alice=204)),
    ("POST /v1/cancel", "?thread=t", None, users(204)),
    ("DELETE /v1/transcript", "?thread=t", None, users(204)),
    ("DELETE /v1/threads/{id:path}", "/v1/threads/t", None, users(204)),
    ("DELETE /v1/history", "", None, users(204)),
]


@pytest.fixture
def spec():
    hook = {"to": "order", "type": "Settled", "verify": "github", "secret_env": "HOOK_SECRET"}
    return shop(mcp_tools=["order.status"], a2a=True, ag_ui=True, webhooks={"payments": hook})


def test_the_table_has_every_route():
    rows = {row[0] for row in TABLE}
    routes = set()
    for each in iter_route_contexts(create_app("shop", "memory://", secret=SECRET).routes):
        if isinstance(each.original_route, WebSocketRoute):
            routes.add(f"WS {each.path}")
        elif isinstance(each.original_route, Mount) or not each.methods:
            # Such a route takes any method, and signs its caller in before it looks at that.
            routes |= {row for row in rows if row.split()[1] == each.path} or {f"? {each.path}"}
        else:
            routes |= {f"{method} {each.path}" for method in each.methods}
    assert routes == rows


async def call(site, method, url, body, headers):
    """The status, and the body unless it never ends."""
    if method == "WS":
        try:
            async with site.connect(url, additional_headers=headers) as socket:
                return 101, await socket.recv()
        except InvalidStatus as refusal:
            return refusal.response.status_code, ""
    headers = headers | {"Accept": "application/json, text/event-stream", "A2A-Version": "1.0"}
    async with site.http.stream(method, url, json=body, headers=headers) as response:
        if url.startswith("/v1/events"):
            return response.status_code, await anext(response.aiter_text())
        return response.status_code, (await response.aread()).decode()


async def test_each_caller_on_each_route(site, guild):
    alice = guild.user("alice")
    receipt = await alice.thread("t").send("Is it PRIVATE?")
    [question] = await eventually(alice.questions, PATIENCE)

    async def alices_data():
        await guild.wait_idle()
        thread = alice.thread("t")
        return await alice.threads(), await alice.questions(), await thread.transcript(), await thread.turns()

    async def try_all(caller):
        """The routes that showed Alice's words."""
        statuses, showing = {}, set()
        for route, filled, body, _ in TABLE:
            method, path = route.split()
            url = filled if "{" in path else path + filled
            url = url.replace("QUESTION", question.id).replace("CONVERSATION", receipt.conversation_id)
            statuses[route], text = await call(site, method, url, body, CALLERS[caller])
            showing |= {route} if "PRIVATE" in text else set()
        assert statuses == {route: wanted[caller] for route, _, _, wanted in TABLE}, caller
        return showing

    before = await alices_data()
    for caller in ("nobody", "bob", "wrong scope", "right scope", "operator"):
        showing = await try_all(caller)
        assert not {each for each in showing if caller != "operator" or " /console/" not in each}, caller
        assert await alices_data() == before, caller
    assert await try_all("alice") >= {"GET /v1/transcript", "GET /v1/questions", "POST /a2a/", "WS /v1/ws"}
    assert await alices_data() != before
