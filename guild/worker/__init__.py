"""Decides who runs what, and when: leases, inboxes, scheduling and commits."""
