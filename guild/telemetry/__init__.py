"""Spans, metrics and health probes. Only `tracing`, `exporting` and `metrics` need the `otel` extra."""
