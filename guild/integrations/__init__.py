"""Adapters that make other frameworks' agents durable. Each needs its extra, and is written on `Context`."""
