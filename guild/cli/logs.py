"""Sends every log line to stderr: readable on a terminal, and JSON otherwise."""

import logging
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from guild.cli.output import safe

if TYPE_CHECKING:
    from structlog.typing import EventDict, Processor

_LEVEL = "GUILD_LOG_LEVEL"
_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]*(?=@)|(password=)[^\s&\"']+")


class _Stderr(logging.Handler):
    """A log handler that looks up `sys.stderr` for each line.

    The chat's prompt replaces that stream for a while.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def choose_level(level: str | None) -> None:
    """Set the log level. It is kept in the environment, so that it reaches child processes too."""
    if level:
        os.environ[_LEVEL] = level


def configure(default_level: str = "warning") -> None:
    """Set up logging. Call this before a guild starts, because earlier loggers are not affected."""
    import structlog

    level = (os.environ.get(_LEVEL) or default_level).upper()
    on_terminal = sys.stderr.isatty()
    stamps: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
    ]
    renderer: Processor = structlog.processors.JSONRenderer()
    if on_terminal:
        renderer = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
        )
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,  # A plain traceback, which shows no local variables.
            _hide_passwords,
            *([_make_safe] if on_terminal else []),
            renderer,
        ],
    )
    handler = _Stderr()
    handler.setFormatter(formatter)
    # Other libraries log the URLs and bodies of their requests at the lower levels.
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.getLogger("guild").setLevel(level)
    logging.captureWarnings(True)
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(_number(level)),
        logger_factory=lambda *_: logging.getLogger("guild"),
        cache_logger_on_first_use=True,
    )


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level]


def _hide_passwords(_logger: Any, _method: str, event: "EventDict") -> "EventDict":
    return {
        name: _PASSWORD.sub(r"\1\2***", value) if isinstance(value, str) else value
        for name, value in event.items()
    }


def _make_safe(_logger: Any, _method: str, event: "EventDict") -> "EventDict":
    return {name: safe(value) if isinstance(value, str) else value for name, value in event.items()}
