import pytest

from guild import GatewaySpec, GuildBuilder, WebhookSpec

HEAD = "id: g\nagents: [{id: account, class_name: ledger.Account}]\n"
HOOK = {"to": "account", "type": "Deposit", "verify": "github", "secret_env": "HOOK_SECRET"}


def test_every_door_is_shut_by_default(load):
    assert not any(dict(load(HEAD).gateway).values())


def test_the_builder_gives_what_the_file_gives(load):
    spec = load(f"{HEAD}gateway: {{a2a: true, ag_ui: true, webhooks: {{pay: {HOOK}}}}}")
    builder = GuildBuilder("g").add_agent_spec(spec.agents[0]).set_gateway(a2a=True)
    built = builder.add_webhook("pay", **HOOK).set_gateway(GatewaySpec(ag_ui=True)).build_spec()
    assert built.gateway == spec.gateway
    assert built.gateway.webhooks == {"pay": WebhookSpec(**HOOK)}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"to": "acount"}, "account"),
        ({"type": "Deposti"}, "Did you mean 'Deposit'"),
        ({"verify": "paypal"}, "stripe"),
        ({"secret_env": "whsec_abc"}, "not the secret itself"),
        ({"payload": "data["}, "not a JSONata expression"),
        ({"to": "account/a", "key": "id"}, "names a key already"),
    ],
)
def test_a_mistake_in_a_webhook_is_explained(problems, change, said):
    text = "\n".join(problems(f"{HEAD}gateway: {{webhooks: {{pay: {HOOK | change}}}}}"))
    assert text.startswith("g.yaml:3: ")
    assert said in text
    assert "whsec_abc" not in text


@pytest.mark.parametrize(
    ("tool", "said"),
    [
        ("account", "Write agent.handler"),
        ("acount.deposit", "account"),
        ("account.deposit", "no @rpc handler"),
    ],
)
def test_a_tool_must_be_an_rpc_handler(problems, tool, said):
    text = "\n".join(problems(f"{HEAD}gateway: {{mcp_tools: [{tool}]}}"))
    assert text.startswith("g.yaml:3: ")
    assert said in text
