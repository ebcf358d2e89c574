"""Builds specs in a line."""

from guild import AgentSpec, GuildBuilder, Settings


def spec_of(*, id="test", settings=None, routes=(), revision=0, shards=None, **agents):
    """Each keyword is an agent's id, with its class, or a pair of its class and its other fields."""
    builder = GuildBuilder(id).set_revision(revision)
    if shards:
        builder.set_shards(shards)
    builder.set_settings(Settings(**{"retry_delay": 0.01, **(settings or {})}))
    for agent_id, agent in agents.items():
        cls, fields = agent if isinstance(agent, tuple) else (agent, {})
        builder.add_agent_spec(AgentSpec(id=agent_id, class_name=cls, **fields))
    for route in routes:
        builder.add_route(route)
    return builder.build_spec()
