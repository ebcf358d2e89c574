"""Everything that talks to Redis: keys, scripts, connections, and a function for each read and write."""
