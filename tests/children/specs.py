"""The guild of a twin and of the agents that it talks to."""

from functools import cache

from guild import AgentBuilder, GuildBuilder, UserProxyAgent
from tests.children import twins as t
from tests.support.node import node_command


@cache
def twin_spec(language, marks, version="", **settings):
    twin = (
        AgentBuilder(t.Twin)
        if language == "python"
        else AgentBuilder.for_command("twin", node_command("twin.mjs"))
    )
    twin.set_properties({"marks": str(marks), "version": version}).set_scope("shared")
    builder = GuildBuilder("twins").set_settings(retry_delay=0.01, partitions=2, **settings)
    for agent in (
        twin,
        AgentBuilder(t.Notes).add_topic("news"),
        AgentBuilder(t.Gate),
        AgentBuilder(UserProxyAgent).set_properties({"default_target": "twin"}),
    ):
        builder.add_agent_spec(agent.build_spec())
    return builder.add_limit("bank", concurrency=1).add_route({"type": "Note", "to": "notes"}).build_spec()
