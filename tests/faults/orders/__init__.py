"""The order example under load, with a flaky bank, cancels and killed workers.

`plan` gives each order its fate. `bank` is the outside world, in a process of its own, and `clients` are the
resources through which workers call it. `run` puts these on the chaos run's stage, and `audit` reads the
bank's ledger at the end.
"""
