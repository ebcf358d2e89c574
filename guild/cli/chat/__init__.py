"""The parts of `guild chat`. They are imported only when a command runs, which keeps `--help` fast."""
