"""Runs an agent's handlers in a child process, which may be written in any language.

The child becomes an ordinary agent class, whose handlers pass messages to it and make its calls on their
`Context`. So leases, journal and commit stay in the worker. docs/protocol.md describes what the two say.
"""
