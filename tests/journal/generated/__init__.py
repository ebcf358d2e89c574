"""A property test of replay: generated handlers, restarted at each checkpoint.

`programs.py` writes the handlers, `agents.py` runs them, `restarts.py` interrupts their worker, `oracle.py`
judges what came of them, and `soak.py` puts these together. They use only Guild's public names and
`Writer.commit`, so they run against the released code too.
"""
