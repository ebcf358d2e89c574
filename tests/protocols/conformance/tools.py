"""The tools that the kit's scenarios call, as ordinary handlers. Their names start with their agent's id."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model

from guild import (
    Agent,
    AskTimeout,
    FilePart,
    GuildBuilder,
    ImagePart,
    Refused,
    TextPart,
    UserChatResponse,
    rpc,
)
from guild.core.blueprint import blueprint_of

IMAGE = ImagePart(url="data:image/png;base64,iVBORw0KGgo=")
FILE = FilePart(url="data:text/plain,Hello", name="hello.txt")


def nothing(name):
    """A message with no fields. Each tool needs a type of its own."""
    return create_model(name)


def titled(keyword, *values):
    return {keyword: [{"const": value, "title": value.title()} for value in values]}


class Prompt(BaseModel):
    message: str


class Region(BaseModel):
    region: str = Field(json_schema_extra={"x-mcp-header": "Region"})


class Account(BaseModel):
    username: str
    email: str


class Name(BaseModel):
    name: str


class Color(BaseModel):
    color: str


class Confirmation(BaseModel):
    ok: bool


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


class Choices(BaseModel):
    untitledSingle: Literal["option1", "option2", "option3"]
    titledSingle: Annotated[str, WithJsonSchema({"type": "string", **titled("oneOf", "value1", "value2")})]
    legacyEnum: Literal["opt1", "opt2"] = Field(json_schema_extra={"enumNames": ["One", "Two"]})
    untitledMulti: list[Literal["option1", "option2", "option3"]]
    titledMulti: list[Annotated[str, WithJsonSchema(titled("anyOf", "value1", "value2"))]]


class Address(BaseModel):
    model_config = ConfigDict(json_schema_extra={"$anchor": "addressDef"})
    street: str = ""
    city: str = ""


class Contact(BaseModel):
    """Tool with JSON Schema 2020-12 features"""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
            "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
            "then": {"required": ["phone"]},
            "else": {"required": ["email"]},
        },
    )
    name: str = ""
    address: create_model("address", __base__=Address) = None
    contactMethod: Literal["phone", "email"] = "email"
    phone: str = ""
    email: str = ""


class Schemas(Agent):
    @rpc
    async def schema_2020_12_tool(self, message: Contact, ctx):
        return message


class Logger(Agent):
    """Logs. It is an agent of its own, since its scenario will not wait behind an open question."""

    @rpc
    async def tool(self, message: nothing("Log"), ctx):
        ctx.logger.info("A handler's log never reaches a client")
        return "Logged"


class Tools(Agent):
    """Answers one of the conformance kit's scenarios."""

    @rpc
    async def simple_text(self, message: nothing("Text"), ctx):
        return "This is a simple text response for testing."

    @rpc
    async def image_content(self, message: nothing("Image"), ctx):
        return UserChatResponse(content=[IMAGE])

    @rpc
    async def audio_content(self, message: nothing("Audio"), ctx):
        return UserChatResponse(content=[FilePart(url="data:audio/wav;base64,UklGRg==")])

    @rpc
    async def embedded_resource(self, message: nothing("Resource"), ctx):
        return UserChatResponse(content=[FILE])

    @rpc
    async def multiple_content_types(self, message: nothing("Mixed"), ctx):
        return UserChatResponse(content=[TextPart(text="Three kinds:"), IMAGE, FILE])

    @rpc
    async def error_handling(self, message: nothing("Error"), ctx):
        raise Refused("This tool intentionally returns an error for testing")

    @rpc
    async def tool_with_progress(self, message: nothing("Progress"), ctx):
        for piece in "abc":
            await ctx.stream(piece)
            await ctx.sleep(0.05)
        return "abc"

    @rpc
    async def reconnection(self, message: nothing("Reconnect"), ctx):
        return "The stream could have been resumed"

    @rpc
    async def custom_headers(self, message: Region, ctx):
        return message.region

    @rpc
    async def elicitation(self, message: Prompt, ctx):
        return await ask(ctx, Account, message.message)

    @rpc
    async def elicitation_sep1034_defaults(self, message: nothing("AskDefaults"), ctx):
        return await ask(ctx, Defaults)

    @rpc
    async def elicitation_sep1330_enums(self, message: nothing("AskChoices"), ctx):
        return await ask(ctx, Choices)

    @rpc
    async def missing_capability(self, message: nothing("AskWithout"), ctx):
        return await ask(ctx, Name)

    @rpc
    async def streaming_elicitation(self, message: nothing("StreamAndAsk"), ctx):
        await ctx.stream("First a piece")
        return await ask(ctx, Name)

    @rpc
    async def input_required_result_elicitation(self, message: nothing("AskName"), ctx):
        return await ask(ctx, Name)

    @rpc
    async def input_required_result_request_state(self, message: nothing("AskState"), ctx):
        await ask(ctx, Confirmation)
        return "state-ok"

    @rpc
    async def input_required_result_multi_round(self, message: nothing("AskTwice"), ctx):
        return f"{await ask(ctx, Name)} {await ask(ctx, Color)}"

    @rpc
    async def input_required_result_tampered_state(self, message: nothing("AskTampered"), ctx):
        return await ask(ctx, Confirmation)


async def ask(ctx, expect, text="Please fill this in"):
    """Many scenarios leave their question open, and the next call waits behind it."""
    try:
        return await ctx.ask_user(text, expect=expect, timeout=2)
    except AskTimeout:
        raise Refused("Nobody answered.") from None


def spec_with_tools(**agents):
    builder = GuildBuilder("conformance")
    for agent, cls in agents.items():
        builder.add_agent_spec({"id": agent, "class_name": cls, "description": cls.__doc__ or ""})
    tools = [f"{agent}.{each.name}" for agent, cls in agents.items() for each in blueprint_of(cls).handlers]
    return builder.set_gateway(mcp_tools=tools).build_spec()


SPEC = spec_with_tools(test=Tools, test_logging=Logger, json=Schemas)
