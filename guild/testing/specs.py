"""Makes the spec that a test runs from the real one."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from guild.core.agent import BaseAgent
from guild.core.codec import explain
from guild.core.errors import DefinitionError, InvalidValue, UnknownAgent, did_you_mean
from guild.core.settings import Settings
from guild.spec.agents import resolve
from guild.spec.models import AgentSpec, GuildSpec

Fake = type[BaseAgent] | partial[BaseAgent]


def adapted(
    spec: GuildSpec,
    fakes: Mapping[str, Fake],
    properties: Mapping[str, Mapping[str, Any]],
    settings: Mapping[str, Any],
) -> GuildSpec:
    """It has an id of its own, so that on a real server it meets neither another test nor the real guild."""
    known = [agent.id for agent in spec.agents]
    for agent_id in (*fakes, *properties):
        if agent_id not in known:
            raise UnknownAgent(f"The guild has no agent {agent_id!r}.{did_you_mean(agent_id, known)}")

    def adapt(agent: AgentSpec) -> AgentSpec:
        # A fake keeps the real agent's scope, so that messages go to the same keys.
        scope = agent.scope or resolve(agent, spec)[0].scope
        merged = {**agent.properties, **properties.get(agent.id, {})}
        return agent.model_copy(update={"scope": scope, "properties": merged})

    try:
        limits = Settings.model_validate({**spec.settings.model_dump(), **settings})
    except ValidationError as error:
        raise InvalidValue(f"settings= is not valid: {explain(error)}.") from None
    agents = tuple(map(adapt, spec.agents))
    return spec.model_copy(
        update={"id": f"{spec.id}-test-{secrets.token_hex(4)}", "agents": agents, "settings": limits}
    )


def class_and_factory(fake: Fake) -> tuple[type[BaseAgent], Callable[..., Any] | None]:
    cls = fake.func if isinstance(fake, partial) else fake
    if not (isinstance(cls, type) and issubclass(cls, BaseAgent)):
        raise DefinitionError(
            f"A fake is an agent class, not {fake!r}. To give it arguments, use functools.partial(Class, …)."
        )
    return cls, None if fake is cls else fake


def own_code(spec: GuildSpec, fakes: Mapping[str, Fake]) -> set[str]:
    """The agents whose class is the project's own: neither a stand-in nor one that comes with Guild."""
    classes = {agent.id: resolve(agent, spec)[0].cls for agent in spec.agents}
    return {
        agent_id
        for agent_id, cls in classes.items()
        if class_and_factory(fakes.get(agent_id, cls))[0] is cls
        and not cls.__module__.startswith("guild.builtin.")
    }
