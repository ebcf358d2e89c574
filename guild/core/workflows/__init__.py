"""What long workflows declare: retries of a step, shared limits, and large state."""
