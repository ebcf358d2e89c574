"""The A2A door, through the SDK's client."""

from contextlib import AsyncExitStack, suppress
from uuid import uuid4

import httpx
import pytest
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
from a2a.helpers import get_artifact_text, get_message_text, new_data_part
from a2a.types import Part, TaskState
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.routing import Mount

from guild.gateway import create_app
from tests.protocols.desk import TRIP, Desk
from tests.support.gateways import PATIENCE, bearer
from tests.support.waiting import eventually


@pytest.fixture
async def connect(gateways):
    async with AsyncExitStack() as stack:

        async def connect(user="alice", version="1.0", **config):
            hooks = {"request": [gateways.route]}
            http = httpx.AsyncClient(
                headers=bearer(user), event_hooks=hooks, timeout=PATIENCE, trust_env=False
            )
            card = await A2ACardResolver(await stack.enter_async_context(http), gateways.url).get_agent_card()
            [interface] = [each for each in card.supported_interfaces if each.protocol_version == version]
            card = types.AgentCard(supported_interfaces=[interface], capabilities=card.capabilities)
            return ClientFactory(ClientConfig(httpx_client=http, **config)).create(card)

        yield connect


def saying(*parts, **fields):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    message = types.Message(**{"message_id": uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields})
    return types.SendMessageRequest(message=message)


async def send(client, *parts, **fields):
    [response] = [each async for each in client.send_message(saying(*parts, **fields))]
    return response.task


def state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def text(task):
    return "".join(get_artifact_text(each, "") for each in task.artifacts)


def pieces(events):
    return [get_artifact_text(e.artifact_update.artifact) for e in events if e.HasField("artifact_update")]


async def get(client, task):
    return await client.get_task(types.GetTaskRequest(id=task.id))


async def test_the_card_comes_from_the_spec(gateways):
    card = await A2ACardResolver(gateways.site.http, gateways.url).get_agent_card()
    assert (card.name, card.description) == ("Front desk", "Books things")
    assert [skill.id for skill in card.skills] == ["desk", "sales"]
    assert card.supported_interfaces[0].url == f"{gateways.url}/a2a/"
    assert card.security_schemes["bearer"].http_auth_security_scheme.scheme == "bearer"
    assert card.capabilities.streaming and not card.capabilities.push_notifications


async def test_the_card_of_a_mounted_gateway_has_its_prefix(guild):
    host = Starlette(routes=[Mount("/chat", create_app(guild, identify=lambda _: "alice"))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host)) as http:
        factory = ClientFactory(ClientConfig(httpx_client=http, streaming=False))
        assert text(await send(await factory.create_from_url("http://localhost/chat"), "hi")) == "hi"


@pytest.mark.parametrize(("version", "killed"), [("1.0", False), ("1.0", True), ("0.3", False)])
async def test_a_task_streams_and_asks_across_three_gateways(gateways, connect, version, killed):
    if killed:
        await gateways.start_process()
    client = await connect(version=version)
    first = client.send_message(saying("trip gate"))
    task = (await anext(first)).task
    assert pieces([await anext(first)]) == TRIP[:1]

    await gateways.replace()
    with suppress(A2AClientError):
        assert [each async for each in first] == []
    second = client.subscribe(types.SubscribeToTaskRequest(id=task.id))
    task = (await anext(second)).task
    assert (state(task), text(task)) == ("working", TRIP[0])
    Desk.gates["gate"].set()
    *streamed, last = [each async for each in second]
    assert pieces(streamed) == TRIP[1:2] and streamed[0].artifact_update.append
    assert state(last.status_update) == "input_required"
    assert get_message_text(last.status_update.status.message) == "Book it?"

    await gateways.replace()
    *streamed, last = [each async for each in client.send_message(saying("yes", task_id=task.id))]
    assert pieces(streamed) == [TRIP[2], "".join(TRIP)]
    assert streamed[-1].artifact_update.last_chunk and not streamed[-1].artifact_update.append
    assert state(last.status_update) == "completed"
    task = await get(client, task)
    assert text(task) == "".join(TRIP)
    assert [get_message_text(each) for each in task.history][:2] == ["trip gate", "Book it?"]


async def test_a_context_is_a_thread(guild, connect):
    client = await connect(streaming=False)
    first = await send(client, "one")
    assert text(await send(client, "recall", context_id=first.context_id)) == "one|one"
    assert text(await send(client, "recall")) == ""
    assert text(await send(client, "hi", metadata={"target": "sales"})) == "This is sales."
    assert (await guild.user("alice").thread(first.context_id).history())[0].text == "one"


async def test_a_repeated_message_is_one_task(guild, connect):
    client = await connect(streaming=False)
    first, again = [await send(client, "once", message_id="m1") for _ in range(2)]
    assert (again.id, text(again)) == (first.id, "once")
    assert (await client.list_tasks(types.ListTasksRequest())).total_size == 1
    with pytest.raises(errors.InvalidParamsError, match="another message"):
        await send(client, "other", message_id="m1")


async def test_endings(connect):
    client = await connect(streaming=False)
    refused, failed = await send(client, "refuse Closed today"), await send(client, "fail")
    assert (state(refused), state(failed)) == ("rejected", "failed")
    assert "Closed today" in get_message_text(refused.status.message)
    assert "hunter2" not in str(failed)
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=failed.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await send(client, "more", task_id=failed.id)
    with pytest.raises(errors.UnsupportedOperationError):
        await anext((await connect()).subscribe(types.SubscribeToTaskRequest(id=failed.id)))


async def test_an_answer_that_does_not_fit_leaves_the_question_open(connect):
    client = await connect(streaming=False)
    task = await send(client, "book")
    assert "seats" in task.status.message.metadata["responseSchema"]["properties"]
    with pytest.raises(errors.InvalidParamsError, match="does not fit"):
        await send(client, "Ann", task_id=task.id)
    task = await send(client, new_data_part({"name": "Ann", "seats": 2, "room": "garden"}), task_id=task.id)
    assert '"seats": 2,' in text(task)


async def test_a_cancel_ends_one_task_of_a_context(connect):
    client = await connect(streaming=False, polling=True)
    tasks = [await send(client, words, context_id="c") for words in ("trip gate", "second", "third")]
    assert list(map(state, tasks)) == ["working", "submitted", "submitted"]
    await eventually(lambda: "gate" in Desk.gates, PATIENCE)
    for task in (tasks[1], tasks[0]):
        assert state(await client.cancel_task(types.CancelTaskRequest(id=task.id))) == "canceled"

    async def third_is_answered():
        return text(await get(client, tasks[2])) == "third"

    await eventually(third_is_answered, PATIENCE, interval=0.05)
    assert Desk.stopped == ["gate"]


async def test_tasks_are_listed_newest_first_from_another_gateway(gateways, connect):
    client = await connect(streaming=False)
    sent = [await send(client, f"n{number}", context_id=f"c{number % 2}") for number in range(4)]
    sent.append(await send(client, "book"))
    await gateways.replace()

    async def listed(**fields):
        return await client.list_tasks(types.ListTasksRequest(**fields))

    pages = [await listed(page_size=2)]
    while pages[-1].next_page_token:
        pages.append(await listed(page_size=2, page_token=pages[-1].next_page_token))
    tasks = [task for page in pages for task in page.tasks]
    assert [task.id for task in tasks] == [task.id for task in reversed(sent)]
    assert [page.total_size for page in pages] == [5, 5, 5] and not tasks[1].artifacts
    assert list(map(text, (await listed(context_id="c1", include_artifacts=True)).tasks)) == ["n3", "n1"]
    assert [task.id for task in (await listed(status="TASK_STATE_INPUT_REQUIRED")).tasks] == [sent[4].id]
    assert (await listed(status_timestamp_after=tasks[1].status.timestamp)).total_size == 2
    with pytest.raises(errors.InvalidParamsError):
        await listed(page_token="nonsense")


async def test_another_user_finds_nothing_of_a_task(connect):
    alice, bob = await connect(streaming=False), await connect("bob")
    task = await send(alice, "book", context_id="shared")
    for attempt in (
        get(bob, task),
        bob.cancel_task(types.CancelTaskRequest(id=task.id)),
        anext(bob.subscribe(types.SubscribeToTaskRequest(id=task.id))),
        send(bob, "{}", task_id=task.id),
        bob.get_task(types.GetTaskRequest(id="no thread")),
    ):
        with pytest.raises(errors.TaskNotFoundError):
            await attempt
    assert not (await bob.list_tasks(types.ListTasksRequest(context_id="shared"))).tasks
    assert state(await get(alice, task)) == "input_required"


async def test_files_come_as_bytes_and_no_address_is_taken(gateways, connect):
    client = await connect(streaming=False)
    parts = [Part(text="see"), Part(raw=b"\x00\xff", filename="a.pdf", media_type="application/pdf")]
    assert list((await send(client, *parts)).artifacts[0].parts) == parts
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send(client, Part(url=f"{gateways.url}/file"))
    push = types.TaskPushNotificationConfig(url=f"{gateways.url}/push", task_id="any")
    with pytest.raises(errors.PushNotificationNotSupportedError):
        await send(await connect(push_notification_config=push), "hi")
    with pytest.raises(errors.PushNotificationNotSupportedError):
        await client.create_task_push_notification_config(push)


@pytest.mark.parametrize("settings", [{"max_threads": 3}])
async def test_the_oldest_idle_context_that_the_door_made_makes_room(guild, connect):
    client = await connect(streaming=False)
    await send(client, "named", context_id="mine")
    waiting, _, new = [await send(client, words) for words in ("book", "old", "new")]
    kept = {each.id for each in await guild.user("alice").threads()}
    assert kept == {"mine", waiting.context_id, new.context_id}


@pytest.mark.parametrize("limits", [{"max_queued_turns": 0}])
async def test_too_many_queued_tasks_get_429(connect):
    client = await connect(streaming=False)
    await send(client, "book", context_id="c")
    with pytest.raises(A2AClientError, match="429"):
        await send(client, "more", context_id="c")
