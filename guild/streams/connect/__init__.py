"""The way from a URL to an open connection to the primary, and what to say when there is none."""
