"""The ways into a guild besides the user's routes. Each is a thin adapter on the public client."""
