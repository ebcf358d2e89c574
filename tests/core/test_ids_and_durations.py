from datetime import timedelta

import pytest

from guild import AgentId, GuildError, Settings, TopicId
from guild.core.durations import seconds
from guild.core.ids import derive_id, partition_of
from guild.core.threads import check_user_id


def test_an_id_splits_at_its_first_slash():
    assert AgentId.from_str("account/https://id.example/7") == AgentId("account", "https://id.example/7")
    assert str(AgentId.from_str("account")) == "account/default"
    assert TopicId.from_str("fees.card/alice") == TopicId("fees.card", "alice")


def test_ids_are_ordered_by_their_text():
    first, second = AgentId("desk", "ann"), AgentId("desk", "bob")
    assert sorted([second, first]) == [first, second]
    assert first <= AgentId("desk", "ann") < second
    assert not first >= second


def test_an_id_equals_its_text_and_no_id_of_the_other_kind():
    assert {AgentId("a", "k"): 1}["a/k"] == 1
    assert AgentId("a", "k") != TopicId("a", "k")


@pytest.mark.parametrize("text", ["", "a b", "a/", "/k", "a\n", "a/\ud800", None, 7])
def test_a_malformed_id_is_refused(text):
    with pytest.raises(GuildError):
        AgentId.from_str(text)


def test_default_is_not_a_user():
    with pytest.raises(GuildError, match="not a valid user id"):
        check_user_id("default")


def test_the_hashes_that_stored_data_depends_on_never_change():
    assert [partition_of(key, 8) for key in ("alice", "bob", "default", "é")] == [7, 0, 7, 6]
    assert derive_id("alice") == "ff23ef7fc0d8229f03a71d51"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (2, 2),
        ("500ms", 0.5),
        ("30s", 30),
        ("5m", 300),
        ("2h", 7200),
        ("7d", 604800),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(given, expected):
    assert seconds(given) == expected


@pytest.mark.parametrize("given", [-1, float("nan"), float("inf"), "soon", "5 weeks", True, None])
def test_what_is_not_a_duration(given):
    with pytest.raises(GuildError, match="500ms"):
        seconds(given)


def test_settings_are_checked_together():
    with pytest.raises(ValueError, match="retry_max_delay"):
        Settings(retry_delay="1m")
