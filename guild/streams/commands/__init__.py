"""A typed function for each plain Redis command that clients and operators need, grouped by subject.

They return what is stored, and leave its meaning to the caller. Writes that must be atomic are not here:
they go through `Effects` and a script.
"""
