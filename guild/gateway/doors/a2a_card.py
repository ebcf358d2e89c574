"""The agent card, which tells anybody what a guild offers at its A2A door, and how to sign in there."""

from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_0_3, PROTOCOL_VERSION_1_0
from starlette.datastructures import URL

from guild.api.operations import summary_of
from guild.gateway.caller import Gateway


async def agent_card(gateway: Gateway, card_url: URL) -> AgentCard:
    """The door's address is taken from the card's own, which is right for a mounted gateway too."""
    directory = await gateway.access.reach()
    guild = summary_of(gateway.access.guild)
    url = str(card_url.replace(path=card_url.path.removesuffix(AGENT_CARD_WELL_KNOWN_PATH) + "/a2a/"))
    card = AgentCard(
        name=guild.name or guild.id,
        description=guild.description or guild.name or guild.id,
        version=str(guild.revision),
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in (PROTOCOL_VERSION_1_0, PROTOCOL_VERSION_0_3)
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=["text/plain", "application/json", "*/*"],
        default_output_modes=["text/plain", "text/markdown", "*/*"],
        skills=[
            AgentSkill(
                id=agent.id, name=agent.name, description=agent.description or agent.name, tags=["chat"]
            )
            for agent in directory.user_facing()
        ],
    )
    if gateway.sign_in.kind == "token":
        scheme = card.security_schemes["bearer"].http_auth_security_scheme
        scheme.scheme, scheme.bearer_format = "bearer", "JWT"
        card.security_requirements.add().schemes.get_or_create("bearer")
    return card
