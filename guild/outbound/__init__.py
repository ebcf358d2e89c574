"""Turns sends into a batch of writes, for clients and workers alike."""
