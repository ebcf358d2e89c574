"""Decides whether to trace, without importing OpenTelemetry to find out."""

import os
import sys

from guild.core.errors import InvalidValue
from guild.core.extras import install_hint
from guild.handling.observer import Observer


def choose_observer(guild_id: str) -> Observer | None:
    """Return an observer that traces the guild if this process has a tracer provider, else None."""
    if not _has_provider() or _disabled():
        return None
    from guild.telemetry.tracing import Tracing

    return Tracing(guild_id)


def trace_as_configured(guild_id: str) -> None:
    """Set the tracer provider that the `OTEL_*` variables ask for, if any.

    The provider is global, so only a command that owns its process should call this.
    """
    endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT"))
    names = _listed("OTEL_TRACES_EXPORTER") or (["otlp"] if endpoint else [])
    if not names or "none" in names or _disabled() or _has_provider():
        return
    try:
        from guild.telemetry.exporting import export_spans
    except ModuleNotFoundError as error:
        raise InvalidValue(
            f"The OTEL_* variables ask for traces, which need {error.name}. "
            f"Install it with: {install_hint('otel')}"
        ) from None
    export_spans(names, default_service=guild_id)


def _has_provider() -> bool:
    # Whoever has set one has imported this module.
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def _disabled() -> bool:
    return "true" in _listed("OTEL_SDK_DISABLED") or "guild" in _listed(
        "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
    )


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()
