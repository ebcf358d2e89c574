"""The way into a guild from outside: sends, asks, logs and changes to a live guild."""
