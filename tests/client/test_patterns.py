"""`listen` with a pattern."""

import asyncio

import pytest

from guild import CursorExpired, Guild, InvalidValue
from tests.support.guilds import spec_of
from tests.support.scripted import Note, Peer


def connect(url, **settings):
    return Guild.connect(spec_of(peer=Peer, settings=settings), url)


async def take(events, count):
    async with asyncio.timeout(20):
        return [await anext(events) for _ in range(count)]


async def test_it_follows_new_topics_from_now_and_can_pick_a_source(url):
    async with connect(url) as guild:
        await guild.publish("orders.old", Note())
        every, anns = guild.listen("orders.*"), guild.listen("orders.*/ann")
        for topic in ("other", "orders.old/bob"):
            await guild.publish(topic, Note())
        assert str((await take(every, 1))[0].topic) == "orders.old/bob"
        waiting = asyncio.gather(take(every, 1), take(anns, 1))
        await guild.publish("orders.new/ann", Note())
        assert [str(event.topic) for (event,) in await waiting] == ["orders.new/ann"] * 2


async def test_a_cursor_resumes_exactly_across_pages_of_full_logs(url):
    async with connect(url, topic_log_length=250) as guild:
        for topics in ("ba", "c"):
            await asyncio.gather(
                *(guild.publish(f"t.{topic}", Note(text=str(n))) for n in range(250) for topic in topics)
            )
        events = await take(guild.listen("t.*", after="0"), 750)
        for topic in ("t.a", "t.b", "t.c"):
            assert [int(each.payload["text"]) for each in events if each.topic.type == topic] == [*range(250)]
        for at in (500, 620, 748):
            assert await take(guild.listen("t.*", after=events[at].cursor), 749 - at) == events[at + 1 :]


async def test_a_cursor_resumes_within_one_millisecond(url):
    async with connect(url) as guild:
        await asyncio.gather(*(guild.publish(f"t.{topic}", Note()) for topic in "cabbca"))
        events = await take(guild.listen("t.*", after="0"), 6)
        for at, event in enumerate(events):
            assert await take(guild.listen("t.*", after=event.cursor), 5 - at) == events[at + 1 :]


async def test_gaps_and_mistakes_are_named(url):
    async with connect(url, topic_log_length=3) as guild:
        cursor = await guild.listen("t.*").start()
        for _ in range(4):
            await guild.publish("t.a", Note())
        for pattern, after in (("t.*", cursor), ("gone.*", "5-0@gone.a")):
            with pytest.raises(CursorExpired):
                await take(guild.listen(pattern, after=after), 1)
        for pattern, after in (("t.*", "5-0"), ("t.a", cursor), ("t[*", None), ("t.*/", None)):
            with pytest.raises(InvalidValue):
                guild.listen(pattern, after=after)
