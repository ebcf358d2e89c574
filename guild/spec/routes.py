"""Finds the route that a message takes."""

import json
from collections.abc import Iterable
from typing import Any

from guild.core.errors import InvalidMessage
from guild.core.settings import Settings
from guild.spec.expressions import Expression
from guild.spec.models import Route

_UNREAD = object()


class Condition(Expression):
    """A route's `when`, compiled. Raises `InvalidValue` if it is not JSONata."""

    def __init__(self, text: str, index: int) -> None:
        advice = "Give the route a `type`, or test the field first, as in $type(total) = 'number'."
        super().__init__(text, f"The condition routes[{index}].when", advice)


class Router:
    """A guild's routes, ready to match."""

    def __init__(self, routes: Iterable[Route], settings: Settings) -> None:
        self._routes = [
            (route, None if route.when is None else Condition(route.when, index))
            for index, route in enumerate(routes)
        ]
        self._timeout = settings.expression_timeout

    def match(self, sender: str, type_name: str, body: bytes) -> Route | None:
        """The first route that takes the message. `sender` is an agent's id, without a key.

        Raises `LimitExceeded` if a condition runs away, and `InvalidMessage` if one fails on the message.
        """
        data = _UNREAD
        for route, condition in self._routes:
            if route.from_ not in (None, sender) or route.type not in (None, type_name):
                continue
            if condition is None:
                return route
            if data is _UNREAD:
                data = _parse(type_name, body)
            if condition.holds(data, self._timeout):
                return route
        return None


def _parse(type_name: str, body: bytes) -> Any:
    try:
        return json.loads(body)  # Unlike orjson, it keeps large integers exact.
    except (ValueError, RecursionError):
        raise InvalidMessage(f"The body of this {type_name} is not JSON, so no route can read it.") from None
