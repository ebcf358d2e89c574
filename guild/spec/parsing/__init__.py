"""Parses a guild file in YAML, JSON or TOML into plain data, and remembers where each value was written."""
