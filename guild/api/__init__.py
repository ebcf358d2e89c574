"""`Guild` and `BlockingGuild`, where the client and the worker meet."""
