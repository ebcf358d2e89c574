"""Copies a whole guild out of Redis and into it, as records that any server version can take."""
