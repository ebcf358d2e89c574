"""What long workflows declare: retries, limits, schedules, resources, typed requests and large state."""
