"""Sets up the OpenTelemetry SDK for a worker's own process."""

import os
from collections.abc import Iterable
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from guild.core.errors import InvalidValue

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def export_spans(exporters: Iterable[str], *, default_service: str) -> None:
    """The SDK reads its other variables itself, and sends the last spans when the process exits."""
    named = SERVICE_NAME in OTELResourceDetector().detect().attributes
    provider = TracerProvider(resource=Resource.create({} if named else {SERVICE_NAME: default_service}))
    for name in exporters:
        provider.add_span_processor(BatchSpanProcessor(_exporter(_otlp() if name == "otlp" else name)))
    trace.set_tracer_provider(provider)


def _otlp() -> str:
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "http/protobuf"
    )
    if protocol not in _OTLP:
        raise InvalidValue(f"The OTLP protocol {protocol!r} is not supported. Use {' or '.join(_OTLP)}.")
    return _OTLP[protocol]


def _exporter(name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        raise InvalidValue(
            f"The span exporter {name!r} is not installed. Install its opentelemetry-exporter-* package, "
            f"or set OTEL_TRACES_EXPORTER to one of: {', '.join(sorted(installed.names))}, none."
        )
    exporter: SpanExporter = installed[name].load()()
    return exporter
