"""A user's events and streamed pieces are in two logs, whose ids may be of the same millisecond."""

import pytest
import redis

from guild import Guild, UserProxyAgent
from guild.streams.keys import Keys
from tests.support.guilds import spec_of

WRITTEN = {
    "message": ("UserMessage", '{"content": "hello"}'),
    "chunk": ("(chunk)", "hi"),
    "response": ("UserChatResponse", '{"content": "hi"}'),
}


@pytest.mark.parametrize(
    "shown",
    [
        ["message 1", "chunk 1", "chunk 1", "response 1"],
        ["chunk 1", "response 1", "message 2"],
        ["chunk 1", "response 1", "message 2", "chunk 2", "response 2"],
    ],
    ids=", ".join,
)
@pytest.mark.one_shard
async def test_pieces_of_the_same_millisecond_lie_between_their_message_and_its_answer(redis_url, shown):
    keys = Keys("test")
    with redis.Redis.from_url(redis_url) as server:
        for kind, turn in map(str.split, shown):
            log, (name, body) = keys.pieces if kind == "chunk" else keys.events, WRITTEN[kind]
            server.xadd(log("ann"), {"type": name, "conv": turn, "ends": 0, "body": body}, id="1000-*")

    async with Guild.run(spec_of(proxy=UserProxyAgent), redis_url) as guild:
        cursor = "0"
        for index in range(len(shown)):
            reader = guild.user("ann").events(after=cursor)
            events = [await anext(reader) for _ in shown[index:]]
            assert [f"{each.kind} {each.conversation_id}" for each in events] == shown[index:]
            cursor = events[0].cursor
