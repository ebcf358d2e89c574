"""Reads an agent class once: its handlers, models and protocols. Every mistake in it surfaces here."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args, get_origin, get_type_hints

from guild.core.agent import Agent, BaseAgent, BaseAgentProps, Scope
from guild.core.codec import codec_for
from guild.core.context import Context
from guild.core.dialogues import ROLES, BoundDialogue, MoveMark
from guild.core.errors import DefinitionError
from guild.core.handlers import Mark, marks_of
from guild.core.messages import RawMessage, introduce, is_message_class, members, wire_name
from guild.core.outcomes import Deferred, Forwarded
from guild.core.protocols import Protocol, classes_of
from guild.core.users import ChatRequest
from guild.core.workflows.resources import ResourceMark
from guild.core.workflows.state_map import StateMap


@dataclass(frozen=True, slots=True, eq=False)
class Handler:
    name: str
    function: Callable[..., Awaitable[Any]]
    mark: Mark
    takes: Any = None
    """The class that the message is read as."""
    returns: tuple[Any, ...] = ()


class Blueprint:
    """All that the runtime needs to know about an agent class. Get one from `blueprint_of`."""

    def __init__(self, cls: type[BaseAgent]) -> None:
        self.cls = cls
        self.props_class = self._props_class()
        self.state_class = self._state_class()
        self.state_codec = codec_for(self.state_class, "state") if self.state_class else None
        self.custom_state = self._has_custom_state()
        self.resources = {
            attribute: mark.name
            for attribute in dir(cls)
            if isinstance(mark := inspect.getattr_static(cls, attribute, None), ResourceMark)
        }
        """The names of the resources that it uses, by attribute."""
        self.maps = self._maps()
        """The key and value types of its `StateMap`s, by attribute."""
        self.handlers: list[Handler] = []
        self.scheduled: dict[str, Handler] = {}
        """The methods marked `@every`, `@cron` or `@on_guild_start`, by name."""
        self.moves: dict[tuple[str, str], Handler] = {}
        """Handlers by dialogue and edge."""
        self.protocols: dict[str, Protocol] = {}
        self.answers: dict[str, set[str]] = {}
        """The wire names that protocols allow as answers, by the request's wire name."""
        self._read_methods()
        self._read_protocols()
        self.signals = self._signals()
        self.queries = self._queries()
        """The wire names of the requests that its `@query` methods answer."""
        named = unique_names(self._message_classes())
        self.classes = {name: cls for name, cls in named.items() if not hasattr(cls, "__guild_schema__")}
        """Those that stand for a child process's messages are left out, so that they clash with none."""
        for each in self.classes.values():
            introduce(each)
        self.competes = any(handler.mark.busy != "queue" for handler in self.handlers)
        self.matches = any(handler.mark.match for handler in self.handlers)
        self.largest_batch = max((handler.mark.batch for handler in self.handlers), default=0)
        self.scope = self._scope()
        self._by_name = {name: self._takers(name) for name in (*named, "str")}
        self._for_any = self._takers("")
        self.sure: tuple[dict[str, Handler], ...] = (self._sure(request=False), self._sure(request=True))
        """For one-way messages and for requests, the handler that takes every message of a wire name."""

    def _sure(self, *, request: bool) -> dict[str, Handler]:
        def first(takers: list[Handler]) -> Handler | None:
            return next((h for h in takers if (h.mark.requests if request else h.mark.events)), None)

        firsts = {name: first(takers) for name, takers in self._by_name.items()}
        return {
            name: handler
            for name, handler in firsts.items()
            if handler and not handler.mark.match and handler.takes not in (Any, RawMessage)
        }

    def candidates(self, name: str) -> list[Handler]:
        """The handlers that take a message of this wire name, in definition order."""
        return self._by_name.get(name, self._for_any)

    def _takers(self, name: str) -> list[Handler]:
        """A query comes first, since its requests pass the mailbox by, and no other handler may run there."""
        takers = [h for h in self.handlers if h.takes in (RawMessage, Any) or wire_name(h.takes) == name]
        return sorted(takers, key=lambda handler: not handler.mark.query)

    def _mistake(self, text: str, member: str = "") -> DefinitionError:
        return DefinitionError(f"{self.cls.__name__}{'.' if member else ''}{member} {text}")

    def _hints(self, annotations: dict[str, Any], owner: Any, member: str) -> dict[str, Any]:
        holder = type("Holder", (), {"__annotations__": annotations, "__module__": owner.__module__})
        names = {"Context": Context, **getattr(self.cls, "__guild_locals__", {}), **vars(self.cls)}
        try:
            return get_type_hints(holder, localns=names)
        except (NameError, AttributeError, TypeError) as error:
            raise self._mistake(
                f"has an annotation that cannot be resolved ({error}). Define or import it at the top of "
                "the module, outside `if TYPE_CHECKING`.",
                member,
            ) from None

    def _annotation(self, name: str) -> Any:
        for owner in self.cls.__mro__[: self.cls.__mro__.index(BaseAgent)]:
            if name in (annotations := inspect.get_annotations(owner)):
                return self._hints({name: annotations[name]}, owner, name)[name]
        if hasattr(self.cls, name):
            raise self._mistake(f"is a value that all instances would share. Write `{name}: Model`.", name)
        return None

    def _props_class(self) -> type[BaseAgentProps]:
        cls = self._annotation("props") or BaseAgentProps
        if not (isinstance(cls, type) and issubclass(cls, BaseAgentProps)):
            raise self._mistake("must be annotated with a subclass of BaseAgentProps.", "props")
        return cls

    def _state_class(self) -> type | None:
        cls: type | None = self._annotation("state")
        if cls is None:
            return None
        if not is_message_class(cls):
            raise self._mistake("must be annotated with a pydantic model or a dataclass.", "state")
        codec_for(cls)
        try:
            cls()
        except (TypeError, ValueError) as error:
            raise self._mistake(
                f"needs a default for every field of {cls.__name__}, because a new instance starts from "
                f"{cls.__name__}(): {error}",
                "state",
            ) from None
        return cls

    def _maps(self) -> dict[str, tuple[Any, ...]]:
        maps = {}
        for owner in reversed(self.cls.__mro__):
            for name, written in inspect.get_annotations(owner).items():
                # Other annotations are left unresolved, since they may name what only a type checker sees.
                hint = self._annotation(name) if "StateMap" in str(written) else None
                if hint is StateMap or (get_origin(hint) is StateMap and name == "state"):
                    raise self._mistake("needs a name and types, as in `items: StateMap[str, Item]`.", name)
                if get_origin(hint) is StateMap:
                    maps[name] = get_args(hint)
                    codec_for(maps[name][0]), codec_for(maps[name][1])
        return maps

    def _signals(self) -> dict[str, type]:
        """A released program may use the name `signals` for something else, which is left alone."""
        listed = getattr(self.cls, "signals", ())
        if is_message_class(listed):
            raise self._mistake("must be a list, as in `signals = [Settled]`.", "signals")
        if not isinstance(listed, list | tuple | set | frozenset):
            return {}
        return unique_names(sorted(filter(is_message_class, listed), key=wire_name))

    def _queries(self) -> frozenset[str]:
        for handler in self.handlers:
            if handler.mark.query and handler.takes in (str, Any, RawMessage):
                raise self._mistake("is a @query, which must name a message class.", handler.name)
        queries = frozenset(wire_name(handler.takes) for handler in self.handlers if handler.mark.query)
        for handler in self.handlers:
            mark, named = handler.mark, is_message_class(handler.takes)
            if mark.requests and not mark.query and named and wire_name(handler.takes) in queries:
                raise self._mistake(
                    "answers what a @query answers too. Give each its own class.", handler.name
                )
        return queries

    def _has_custom_state(self) -> bool:
        for hook in ("on_message", "on_start", "close", "save_state", "load_state"):
            if not inspect.iscoroutinefunction(getattr(self.cls, hook)):
                raise self._mistake(f"is not async. Write `async def {hook}`.", hook)
        saves = self.cls.save_state is not BaseAgent.save_state
        loads = self.cls.load_state is not BaseAgent.load_state
        if saves != loads and self.state_class is None:
            raise self._mistake("has only one of save_state and load_state. Write both.")
        return saves or loads

    def _read_methods(self) -> None:
        # A subclass's methods come before those it inherits, so that it can narrow them with match=.
        for name in dict.fromkeys(name for owner in self.cls.__mro__ for name in vars(owner)):
            function = inspect.getattr_static(self.cls, name)
            for mark in marks_of(getattr(function, "__func__", function)) or marks_of(function):
                if not issubclass(self.cls, Agent):
                    raise self._mistake("is a handler, so the class must derive from Agent.", name)
                self._add(name, function, mark)
        if self.cls.on_message is not BaseAgent.on_message:
            self._add("on_message", self.cls.on_message, Mark(events=True, requests=True))
        elif not issubclass(self.cls, Agent):
            raise self._mistake("has no on_message. Write one, or derive from Agent and mark handlers.")

    def _add(self, name: str, function: Any, mark: Mark) -> None:
        scheduled = mark.period is not None or mark.at_start or mark.crons
        form = f"`async def {name}(self, {'' if scheduled else 'message: YourMessage, '}ctx: Context)`"
        if not inspect.iscoroutinefunction(function):
            raise self._mistake(f"is not an async method. Write {form}.", name)
        given = inspect.signature(function).parameters
        parameters = [key for key, each in given.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if not len(parameters) == len(given) == (2 if scheduled else 3):
            raise self._mistake(f"has the wrong parameters. Write {form}.", name)
        if scheduled:
            if earlier := self.scheduled.get(name):
                mark = Mark(
                    period=mark.period or earlier.mark.period,
                    at_start=mark.at_start or earlier.mark.at_start,
                    crons=earlier.mark.crons + mark.crons,
                )
            self.scheduled[name] = Handler(name, function, mark)
        elif isinstance(mark, MoveMark):
            dialogue, edge = mark.move
            self._speak(dialogue)
            handler = Handler(name, function, mark, dialogue.messages.get(edge))
            self.moves.setdefault((dialogue.name, edge), handler)
        else:
            annotations = inspect.get_annotations(function)
            wanted = {key: annotations[key] for key in (parameters[1], "return") if key in annotations}
            hints = self._hints(wanted, inspect.unwrap(function), name)
            if parameters[1] not in hints and name != "on_message":
                raise self._mistake(f"does not say which message it takes. Write {form}.", name)
            returns = members(hints["return"]) if "return" in hints else ()
            for cls in members(self._message_in(hints.get(parameters[1], Any), mark, name)):
                self._add_handler(Handler(name, function, mark, Any if cls is object else cls, returns))

    def _message_in(self, annotation: Any, mark: Mark, name: str) -> Any:
        is_list = get_origin(annotation) in (list, Sequence)
        if mark.batch and not is_list:
            raise self._mistake("has batch=, so it takes a list. Annotate it as `list[YourMessage]`.", name)
        if is_list and not mark.batch:
            raise self._mistake("takes a list. Say how long that may be, as in @event(batch=500).", name)
        return get_args(annotation)[0] if is_list else annotation

    def _add_handler(self, new: Handler) -> None:
        if not (is_message_class(new.takes) or new.takes in (str, Any)):
            raise self._mistake(
                f"takes {new.takes!r}. A message is a pydantic model or a dataclass.", new.name
            )
        codec_for(new.takes)
        for old in self.handlers:
            covers = old.mark.events >= new.mark.events and old.mark.requests >= new.mark.requests
            same_class = (
                old.function.__qualname__.rpartition(".")[0] == new.function.__qualname__.rpartition(".")[0]
            )
            if old.takes is new.takes and old.mark.match is None and covers and same_class:
                raise self._mistake(
                    f"can never run, because {old.name} takes every {new.takes.__name__} first. "
                    f"Give {old.name} a match=, or move it below.",
                    new.name,
                )
        self.handlers.append(new)

    def _speak(self, protocol: Protocol) -> None:
        if self.protocols.setdefault(protocol.name, protocol).digest != protocol.digest:
            raise self._mistake(f"speaks two different protocols named {protocol.name!r}. Rename one.")

    def _read_protocols(self) -> None:
        claimed = self.cls.protocols
        if not isinstance(claimed, list | tuple) or not all(isinstance(each, Protocol) for each in claimed):
            raise self._mistake("must be a list of protocols and bound dialogues.", "protocols")
        for protocol in claimed:
            self._speak(protocol)
        for protocol in self.protocols.values():
            if not isinstance(protocol, BoundDialogue):
                self._check_protocol(protocol)
                continue
            for edge, function in protocol.defaults.items():
                default = Handler(function.__name__, function, Mark(), protocol.messages[edge])
                self.moves.setdefault((protocol.name, edge), default)
            if protocol in claimed:
                self._check_dialogue(protocol)

    def _check_protocol(self, protocol: Protocol) -> None:
        for request, answers in protocol.requests.items():
            name = wire_name(request)
            if not any(h.mark.requests if answers else h.mark.events for h in self._takers(name)):
                raise self._mistake(
                    f"claims the protocol {protocol.name!r}, but has no {'@rpc' if answers else '@event'} "
                    f"handler for {request.__name__}. Add one, or drop the protocol."
                )
            if answers:
                self.answers.setdefault(name, set()).update(map(wire_name, answers))

    def _check_dialogue(self, dialogue: BoundDialogue) -> None:
        """Check that the agent can play one side of the dialogue.

        It needs a handler for each move of the other side, except for moves that end the session.
        """
        gaps = [
            dict.fromkeys(
                edge.name
                for edge in dialogue.pattern.edges
                if peer in edge.roles
                and (edge.source is None or edge.target not in dialogue.pattern.ends)
                and (dialogue.name, edge.name) not in self.moves
            )
            for peer in ROLES
        ]
        if all(gaps):
            raise self._mistake(
                f"claims the dialogue {dialogue.name!r}, but lacks handlers for {', '.join(gaps[0])} "
                f"(as responder) or {', '.join(gaps[1])} (as initiator). Add them with @….on(edge)."
            )

    def _message_classes(self) -> Iterable[type]:
        classes = [cls for handler in self.handlers for cls in (handler.takes, *handler.returns)]
        classes += [cls for protocol in self.protocols.values() for cls in classes_of(protocol)]
        classes += self.signals.values()
        return (
            cls for cls in classes if is_message_class(cls) and cls not in (RawMessage, Deferred, Forwarded)
        )

    def _scope(self) -> Scope:
        if self.cls.scope not in (None, "user", "thread", "shared"):
            raise self._mistake(f"is {self.cls.scope!r}. Use 'user', 'thread' or 'shared'.", "scope")
        chats = any(handler.takes is ChatRequest for handler in self.handlers)
        return self.cls.scope or ("user" if chats else "shared")


def blueprint_of(cls: object) -> Blueprint:
    """Raises `DefinitionError` unless this is an agent class that can run."""
    if not (isinstance(cls, type) and issubclass(cls, BaseAgent)):
        raise DefinitionError(f"{cls!r} is not an agent class. Derive it from guild.Agent.")
    return _cached_blueprint(cls)


_cached_blueprint: Callable[[Any], Blueprint] = lru_cache(maxsize=1024)(Blueprint)


def unique_names(classes: Iterable[type]) -> dict[str, type]:
    """The classes by wire name. Raises `DefinitionError` if two share one."""
    named: dict[str, type] = {}
    for cls in classes:
        first = named.setdefault(wire_name(cls), cls)
        if first is not cls:
            raise DefinitionError(
                f"{first.__module__}.{first.__qualname__} and {cls.__module__}.{cls.__qualname__} are both "
                f"called {wire_name(cls)!r} on the wire. "
                'Use one class, or rename one with @message_type("…").'
            )
    return named
