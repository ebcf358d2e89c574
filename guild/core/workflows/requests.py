"""`Request` is the base of messages that name their answer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import BaseModel

from guild.core.errors import DefinitionError
from guild.core.messages import Expected

AnswerT = TypeVar("AnswerT", covariant=True)


class Request(BaseModel, Generic[AnswerT]):
    """A message that names its answer, as in `class Status(Request[Order])`, so `ask` needs no `expect`."""


def expected_for(message: object, expect: Expected) -> Expected:
    """What to read a message's answer as. The caller's `expect` wins."""
    return answer_of(type(message)) if expect is None else expect


def _answer_of(cls: type) -> Any:
    bound: dict[Any, Any] = {}
    for base in cls.__mro__:
        generic = vars(base).get("__pydantic_generic_metadata__")
        if generic and (origin := generic["origin"]):
            arguments = [
                bound.get(each, each) if isinstance(each, TypeVar) else each for each in generic["args"]
            ]
            if origin is Request:
                return None if isinstance(arguments[0], TypeVar) else _resolved(arguments[0], cls)
            bound = dict(zip(origin.__pydantic_generic_metadata__["parameters"], arguments, strict=False))
    return None


answer_of: Callable[[Any], Expected] = lru_cache(maxsize=4096)(_answer_of)


def _resolved(answer: Any, cls: type) -> Any:
    """An answer may be named as text, if its class comes later in the module."""
    holder = type("Holder", (), {"__annotations__": {"answer": answer}, "__module__": cls.__module__})
    try:
        return get_type_hints(holder, include_extras=True)["answer"]
    except NameError as error:
        raise DefinitionError(
            f"{cls.__name__} names an answer that cannot be resolved ({error}). "
            "Define or import it at the top of the module, or give expect=."
        ) from None
