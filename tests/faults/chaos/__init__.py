"""Accounts pay each other on three workers while faults strike, and a model checks the books.

`accounts` are the agents, and `tellers` place the orders. `stage` has the servers and the workers,
which `faults` break. `run` puts these together, and `model` says what must be true at the end.
If it is not, `evidence` saves what the servers hold.
"""
