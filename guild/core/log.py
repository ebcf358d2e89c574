"""Provides Guild's loggers. It leaves the configuration of logging to the application."""

import logging
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger


def get_logger(**context: Any) -> "FilteringBoundLogger":
    """A structlog logger, or one that feeds the standard `guild` logger if structlog is not configured.

    Unconfigured, structlog would print every level to the application's standard output.
    """
    import structlog

    if structlog.is_configured():
        logger = structlog.get_logger("guild", **context)
    else:
        logger = structlog.wrap_logger(
            logging.getLogger("guild"),
            processors=[structlog.stdlib.filter_by_level, _for_logging],
            wrapper_class=structlog.stdlib.BoundLogger,
            **context,
        )
    return cast("FilteringBoundLogger", logger)


def _for_logging(_logger: object, _method: str, event: "EventDict") -> dict[str, Any]:
    text, exc_info = event.pop("event"), event.pop("exc_info", None)
    fields = " ".join(f"{name}={value!r}" for name, value in event.items())
    return {"msg": f"{text} {fields}", "exc_info": exc_info}
