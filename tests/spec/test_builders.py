import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from guild import (
    Agent,
    AgentBuilder,
    AgentId,
    BaseAgentProps,
    GuildBuilder,
    Route,
    Settings,
    SpecError,
    TopicId,
    message_type,
)
from guild.spec.agents import resolve


class DeskProps(BaseAgentProps):
    token: SecretStr = Field(SecretStr(""), exclude=True)
    size: int = 1

    @field_validator("size")
    @classmethod
    def double(cls, size):
        return size * 2


class HTTPOrderDesk(Agent):
    props: DeskProps


def resolved(agent):
    guild = GuildBuilder("g").add_agent_spec(agent).build_spec()
    return resolve(guild.agents[0], guild)


def test_a_class_that_cannot_be_imported():
    class Local(Agent):
        pass

    assert resolved(AgentBuilder(Local).build_spec())[0].cls is Local


def test_the_id_and_name_come_from_the_class():
    for agent_class in (HTTPOrderDesk, "shop.HTTPOrderDesk"):
        agent = AgentBuilder(agent_class).build_spec()
        assert (agent.id, agent.name) == ("http_order_desk", "http_order_desk")


def test_properties_keep_their_secrets_and_are_validated_once():
    given = {"token": "s3cret", "size": 2}
    specs = [
        AgentBuilder(HTTPOrderDesk).set_properties(each).build_spec() for each in (given, DeskProps(**given))
    ]
    assert specs[0] == specs[1]
    for spec in specs:
        props = resolved(spec)[1]
        assert (props.token.get_secret_value(), props.size) == ("s3cret", 4)


def test_a_copy_with_other_properties_uses_them():
    agent = AgentBuilder(HTTPOrderDesk).set_properties(DeskProps(size=2)).build_spec()
    assert resolved(agent.model_copy(update={"properties": {"size": 5}}))[1].size == 10


def test_every_setter():
    agent = AgentBuilder("ledger.Account").set_id("a").set_name("A").set_description("d").set_scope("user")
    agent.set_partitions(2).set_concurrency(3).set_user_facing().add_topic("t").set_state_ttl("1h")
    builder = GuildBuilder("g").set_id("h").set_description("e").add_import_path(".")
    builder.set_settings(Settings(lease=1)).set_settings({"grace": "2s"}, attempts=5)
    spec = builder.add_agent_spec(agent.build_spec()).build_spec()
    assert (spec.id, spec.description, spec.settings) == ("h", "e", Settings(lease=1, grace=2, attempts=5))
    assert spec.agents[0].model_dump(mode="json") == {
        "id": "a",
        "class_name": "ledger.Account",
        "name": "A",
        "description": "d",
        "properties": {},
        "topics": [{"topic": "t", "key": None}],
        "scope": "user",
        "partitions": 2,
        "concurrency": 3,
        "user_facing": True,
        "state_ttl": 3600,
    }


def test_the_forms_of_a_route():
    builder = GuildBuilder("g").add_agent_spec(AgentBuilder(HTTPOrderDesk).set_id("a").build_spec())
    plain = {"from": "a", "to": "a/k"}
    for route in (plain, Route(**plain), Route(from_="a", to=AgentId("a", "k"))):
        builder.add_route(route)
    assert len(set(builder.build_spec().routes)) == 1


def test_mistakes_are_spec_errors_with_key_paths():
    with pytest.raises(SpecError) as caught:
        AgentBuilder(HTTPOrderDesk).set_id("a b").set_partitions(0).build_spec()
    assert [problem.path for problem in caught.value.problems] == ["id", "partitions"]
    with pytest.raises(SpecError, match="not an agent class"):
        AgentBuilder(DeskProps).build_spec()
    with pytest.raises(SpecError, match=r"^routes\[0\]\.to: The guild has no agent 'a'"):
        GuildBuilder("g").add_route({"to": "a"}).build_spec()


def test_a_file_can_be_completed_in_code(write, load):
    path = write("g.yaml", "id: g\nsettings: {lease: 1s}\nroutes: {to: desk}")
    builder = GuildBuilder.from_file(path)
    with pytest.raises(SpecError, match=r"^g\.yaml:3: The guild has no agent 'desk'"):
        builder.build_spec()
    builder.set_settings(grace=3).add_agent_spec(AgentBuilder("ledger.Account").set_id("desk").build_spec())
    spec = builder.build_spec()
    assert (spec.source, spec.settings) == (path, Settings(lease=1, grace=3))


def test_from_file_gives_the_files_spec(load):
    spec = load("id: g\nagents: {id: a, class_name: ledger.Account, properties: {label: 007}}")
    assert GuildBuilder.from_file("g.yaml").build_spec() == spec


def test_ids_and_message_classes_stand_for_their_names():
    @message_type("desk.Order")
    class Order(BaseModel):
        pass

    assert Route(from_=AgentId("a"), type=Order, to="b") == Route(from_="a", type="desk.Order", to="b")
    desk = AgentBuilder(HTTPOrderDesk).add_topic(TopicId("news"))
    assert [each.topic for each in desk.build_spec().topics] == ["news"]
    with pytest.raises(SpecError, match="news/today"):
        desk.add_topic(TopicId("news", "today")).build_spec()
