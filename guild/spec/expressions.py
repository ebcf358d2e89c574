"""JSONata expressions from a guild file, which run within a bound on time and depth."""

import sys
from time import thread_time
from typing import Any

from guild.core.errors import InvalidMessage, InvalidValue, LimitExceeded

_MAX_DEPTH = 100


class Expression:
    """A compiled expression. Raises `InvalidValue` if the text is not JSONata.

    Errors at run time call it by its `label`, because its text may hold a variable's value. `advice` is for
    the case that it fails on some data.
    """

    def __init__(self, text: str, label: str, advice: str) -> None:
        limit = sys.getrecursionlimit()
        from jsonata import JException, Jsonata

        sys.setrecursionlimit(limit)  # Importing it raises the limit for the whole process.
        self._label, self._advice = label, advice
        try:
            self._expression = Jsonata(text)
        except Exception as error:  # The parser fails on some inputs with errors that are not its own.
            reason = f": {error}, at character {error.location}" if isinstance(error, JException) else ""
            raise InvalidValue(f"{text!r} is not a JSONata expression{reason}.") from None
        self._expression.set_validate_input(False)

    def holds(self, data: Any, timeout: float) -> bool:
        return bool(self._expression.boolize(self.value(data, timeout)))

    def value(self, data: Any, timeout: float) -> Any:
        """The result, or None if there is none. Raises `LimitExceeded` or `InvalidMessage`."""
        # The library's own clock starts when the expression is compiled, and is the wall's. This one
        # starts now and counts only this thread's work, so a busy machine fails no message.
        deadline, depth = thread_time() + timeout, 0

        def enter(*_: object) -> None:
            nonlocal depth
            depth += 1
            if depth > _MAX_DEPTH:
                raise RecursionError
            if thread_time() > deadline:
                raise TimeoutError

        def leave(*_: object) -> None:
            nonlocal depth
            depth -= 1

        try:
            return self._expression.evaluate(data, {"__evaluate_entry": enter, "__evaluate_exit": leave})
        except (TimeoutError, RecursionError) as error:
            excess = f"ran for over {timeout:g}s" if isinstance(error, TimeoutError) else "recursed too deep"
            raise LimitExceeded("expression_timeout", f"{self._label} {excess}. Simplify it.") from None
        except Exception as error:
            # The library's text quotes the message's values, which may be private.
            code = getattr(error, "error", type(error).__name__)
            raise InvalidMessage(
                f"{self._label} cannot be applied to this message (JSONata error {code}). {self._advice}"
            ) from None
