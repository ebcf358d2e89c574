"""Runs MCP's conformance kit against a gateway: `make test-mcp`."""
