"""`@tool`: an agent's own methods as its model's tools."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, TypeVar, cast, get_type_hints, overload

import orjson
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from guild.builtin.llm.calls import Arguments, Tool
from guild.builtin.llm.schemas import function_name, written_out
from guild.builtin.model_turns import Approvers, check_approvers
from guild.core.context import Context
from guild.core.errors import DefinitionError

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
Approval = Approvers | Callable[..., Approvers | None] | None


@dataclass(frozen=True, slots=True)
class _Mark:
    approval: Approval


@overload
def tool(method: MethodT, /) -> MethodT: ...


@overload
def tool(*, approval: Approval = None) -> Callable[[MethodT], MethodT]: ...


def tool(method: Callable[..., Any] | None = None, /, *, approval: Approval = None) -> Any:
    """Offer a method of an `LLMAgent` to its model, which is told its name, docstring and parameters.

    It runs as a step, or with a parameter `ctx` as a part of the handler. `approval` is a list of user ids,
    or "user", or a function that takes some of the tool's arguments by name and returns either or None.
    """
    if method is None:
        return partial(tool, approval=approval)
    if not inspect.isfunction(method):
        raise DefinitionError(f"@tool was given {method!r}. Put it on a plain method, and name its options.")
    name, (_, *parameters) = method.__qualname__, inspect.signature(method).parameters.values() or [None]
    names = [each.name for each in parameters if each]
    if any(each and each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise DefinitionError(f"The tool {name} gets its arguments by name. Remove `*args`, `**` and `/`.")
    if missing := [each for each in names if each not in ("ctx", *method.__annotations__)]:
        raise DefinitionError(f"The tool {name} does not say what {missing[0]!r} is. Annotate it.")
    if "ctx" in names and not inspect.iscoroutinefunction(method):
        raise DefinitionError(f"The tool {name} takes `ctx`, and so it must be async.")
    if callable(approval):
        if unknown := [each for each in _wanted_by(approval) or () if each not in names or each == "ctx"]:
            raise DefinitionError(
                f"The approval of {name} takes {unknown[0]!r}, which is not one of the tool's arguments. "
                "Name those that it needs, as in `lambda amount: …`."
            )
    elif approval is not None:
        check_approvers(approval)
    setattr(method, "__guild_tool__", _Mark(approval))  # noqa: B010
    return method


class Function:
    def __init__(self, cls: type, name: str, method: Callable[..., Any], approval: Approval) -> None:
        self._method, self._approval = method, approval
        _, *parameters = inspect.signature(method).parameters.values()
        self.takes_ctx = any(each.name == "ctx" for each in parameters)
        try:
            self._model = _model_of(cls, method, [each for each in parameters if each.name != "ctx"])
            schema = written_out(self._model.model_json_schema())
        except (NameError, PydanticUserError) as error:
            raise DefinitionError(
                f"The tool {method.__qualname__} has a parameter whose type has no JSON schema, or cannot be "
                f"resolved: {error}"
            ) from None
        self.tool = Tool(
            function_name(name),
            inspect.getdoc(method) or "",
            schema,
            "inline" if self.takes_ctx else "step",
            name,
            prepare=self._with_defaults,
            approval=self._approvers,
        )

    async def call(self, agent: object, arguments: Arguments, ctx: Context) -> str:
        given = self._read(arguments) | ({"ctx": ctx} if self.takes_ctx else {})
        if inspect.iscoroutinefunction(self._method):
            result = await self._method(agent, **given)
        else:
            result = await asyncio.to_thread(self._method, agent, **given)
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    def _read(self, arguments: Arguments) -> Arguments:
        values = self._model.model_validate_json(orjson.dumps(arguments))
        return {str(field.alias): getattr(values, name) for name, field in self._model.model_fields.items()}

    def _with_defaults(self, arguments: Arguments) -> Arguments:
        """An approver sees the defaults too."""
        values = self._model.model_validate_json(orjson.dumps(arguments))
        return values.model_dump(mode="json", by_alias=True, exclude=values.model_fields_set) | arguments

    def _approvers(self, arguments: Arguments) -> Approvers | None:
        if not callable(self._approval):
            return self._approval
        values, wanted = self._read(arguments), _wanted_by(self._approval)
        return self._approval(**(values if wanted is None else {name: values[name] for name in wanted}))


def _functions_of(cls: type) -> dict[str, Function]:
    """A class's tools, by the method's name."""
    methods = {name: each for owner in reversed(cls.__mro__) for name, each in vars(owner).items()}
    return {
        name: Function(cls, name, method, mark.approval)
        for name, method in methods.items()
        if isinstance(mark := getattr(method, "__guild_tool__", None), _Mark)
    }


functions_of: Callable[[Any], dict[str, Function]] = lru_cache(maxsize=1024)(_functions_of)


def tool_context(ctx: Context, prefix: str) -> Context:
    return cast(Context, _ToolContext(ctx, prefix))


@Context.register
class _ToolContext:
    """The handler's `ctx`, as one call of a tool gets it.

    The model may call a tool twice, so each call has step names and idempotency keys of its own.
    """

    def __init__(self, ctx: Context, prefix: str) -> None:
        self._ctx, self._prefix = ctx, prefix

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ctx, name)
        return partial(found, pause_timeouts=True) if name in ("ask", "ask_user", "ask_anyone") else found

    async def step(self, name: str, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return await self._ctx.step(f"{self._prefix} {name}", fn, *args, **options)

    def idempotency_key(self, name: str) -> str:
        return self._ctx.idempotency_key(f"{self._prefix} {name}")


def _wanted_by(function: Callable[..., Any]) -> list[str] | None:
    """The names of a function's parameters, or None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters) else [p.name for p in parameters]


def _model_of(cls: type, method: Callable[..., Any], parameters: list[inspect.Parameter]) -> type[BaseModel]:
    written = {each.name: each.annotation for each in parameters}
    holder = type("Holder", (), {"__annotations__": written, "__module__": method.__module__})
    hints = get_type_hints(holder, localns=getattr(cls, "__guild_locals__", {}), include_extras=True)
    # The fields go by aliases, since a field must not have a name such as `json`, and a parameter may.
    fields: dict[str, Any] = {}
    for number, each in enumerate(parameters):
        default = ... if each.default is each.empty else each.default
        field = default if isinstance(default, FieldInfo) else Field(default)
        fields[f"p{number}"] = Annotated[hints[each.name], Field(alias=each.name)], field
    return create_model(method.__name__, __config__=ConfigDict(extra="forbid"), **fields)
