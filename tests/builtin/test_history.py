"""The proxy writes its state and its requests itself. These tests hold that to the public models."""

import tracemalloc
from datetime import UTC, datetime, timedelta

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from guild import (
    ChatRequest,
    Deferred,
    FilePart,
    HistoryEntry,
    ImagePart,
    Settings,
    TextFormat,
    TextPart,
    UserProxyAgentProps,
)
from guild.builtin.history import History
from guild.builtin.proxy_state import ProxyState, Turn, chat_request
from guild.core.codec import codec_for
from guild.core.messages import encode

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
ROOMY = UserProxyAgentProps(max_history_messages=10_000, max_history_bytes=10**9)

texts = st.text(max_size=20)
parts = st.one_of(
    st.builds(TextPart, text=texts),
    st.builds(ImagePart, url=texts, alt=texts),
    st.builds(FilePart, url=texts, name=texts),
)
contents = texts | st.lists(parts, max_size=3)
times = st.integers(0, 2000).map(lambda ms: NOON + timedelta(milliseconds=ms))
sayings = st.tuples(st.sampled_from(["user", "assistant"]), contents, st.sampled_from(TextFormat), times)


def as_parts(content):
    return [TextPart(text=content)] if isinstance(content, str) else content


def as_text(content):
    return "\n".join(part.text for part in as_parts(content) if isinstance(part, TextPart))


def add(history, role, content, conversation, *, at=NOON, props=ROOMY):
    history.add(role, content, TextFormat.PLAIN, at=at, conversation_id=conversation, props=props)


def read(history):
    return ChatRequest.model_validate_json(
        encode(chat_request("ann", None, "", history), Settings())[1]
    ).history


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(sayings, max_size=4), contents, st.sampled_from([None, "trip"]), st.booleans())
def test_what_the_proxy_writes_is_what_the_models_would(said, content, thread, transcribed):
    history, entries = History(), []
    for role, each, text_format, at in said:
        history.add(role, each, text_format, at=at, conversation_id="c", props=ROOMY)
        kept = [] if all(isinstance(part, TextPart) for part in as_parts(each)) else each
        entries.append(
            HistoryEntry(
                role=role, text=as_text(each), at=at, parts=kept, format=text_format, conversation_id="c"
            )
        )

    request = ChatRequest(
        user_id="ann", thread_id=thread, text=as_text(content), content=as_parts(content), history=entries
    )
    request = ChatRequest.model_validate(request.model_dump())  # The proxy sets every field.
    assert encode(chat_request("ann", thread, content, history), Settings()) == encode(request, Settings())

    codec = codec_for(ProxyState)
    turns = [Turn(Deferred(message_id="m", conversation_id="c"), content, "desk", "r", 7)]
    state = ProxyState(turns=turns, reminder_due=NOON, transcribed=transcribed, history=history)
    stored = codec.dump(state, Settings())
    loaded = codec.load(stored)
    assert list(orjson.loads(stored)) == list(ProxyState.__slots__)
    assert (read(loaded.history), loaded.turns, loaded.reminder_due) == (entries, turns, NOON)
    assert loaded.transcribed is transcribed


def test_an_answer_goes_with_its_question_and_gives_back_its_room():
    history, props = History(), UserProxyAgentProps(max_history_bytes=20)
    add(history, "user", "q" * 6, "first")
    add(history, "assistant", "news", "unprompted")
    add(history, "assistant", "a" * 6, "first")
    add(history, "user", "é" * 3, "second")
    history.bound(NOON, props)
    assert [entry.text for entry in read(history)] == ["news", "ééé"]

    add(history, "assistant", "a" * 10, "second")
    history.bound(NOON, props)
    assert len(read(history)) == 3


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(["user", "assistant"]), texts, st.sampled_from("abc")), max_size=12),
    st.integers(1, 5),
)
def test_entries_go_from_the_start_the_middle_and_the_end_as_from_a_list(said, most):
    history, kept, props = History(), [], UserProxyAgentProps(max_history_messages=most)
    for entry in said:
        add(history, *entry)
        history.bound(NOON, props)
        kept.append(entry)
        if len(kept) > most:
            role, _, cut = kept.pop(0)
            kept = [each for each in kept if role != "user" or each[2] != cut]
        assert [(each.role, each.text, each.conversation_id) for each in read(history)] == kept
        assert list(history) == read(history)


def test_an_entry_goes_when_it_is_as_old_as_the_limit():
    history, props = History(), UserProxyAgentProps(history_ttl="1h")
    add(history, "user", "old", "first")
    add(history, "user", "new", "second", at=NOON + timedelta(milliseconds=1))
    history.bound(NOON + timedelta(hours=1), props)
    assert [entry.text for entry in read(history)] == ["new"]


def test_bounding_tells_when_the_next_entry_goes():
    history, props, hour = History(), UserProxyAgentProps(history_ttl="1h"), timedelta(hours=1)
    assert history.bound(NOON, props) is None
    add(history, "user", "old", "first")
    add(history, "user", "new", "second", at=NOON + hour / 2)
    dues = [history.bound(NOON + hour * passed, props) for passed in (0.5, 0.9, 1, 1.5)]
    assert dues == [NOON + hour, NOON + hour, NOON + hour * 1.5, None]


def test_a_huge_entry_loses_its_attachments_and_then_the_end_of_its_text():
    history, props = History(), UserProxyAgentProps(max_history_bytes=42)
    add(history, "user", [TextPart(text="Look"), ImagePart(url="x" * 100)], "first", props=props)
    add(history, "user", "é" * 100, "second", props=props)
    assert [(entry.text, entry.parts) for entry in read(history)] == [("Look", []), ("é" * 7 + " […]", [])]


def test_a_short_entry_takes_little_memory():
    history = History()
    tracemalloc.start()
    try:
        for _ in range(1000):
            add(history, "user", "Hello", "c")
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used / 1000 < 600
