"""Where the released code is, for the benchmark and the tests that run it beside this checkout's.

`python -m` imports from its working folder first. So a process that is started in `RELEASED` has the
released `guild`, and one that is started in the project's root has this checkout's. What such a process
imports from `tests` may use only Guild's public names, since private ones move.
"""

from pathlib import Path

RELEASE = "92e15f7"
RELEASED = Path(__file__).resolve().parents[2] / ".tools" / RELEASE


def released_code():
    """The folder. Without the package in it, a process there would quietly run this checkout's."""
    if not (RELEASED / "guild/__init__.py").exists():
        raise RuntimeError(f"{RELEASED} does not hold the released code. Run `make released`.")
    return RELEASED


def require_released_code():
    """Stop a program that is to record what the release does, unless it has imported the release."""
    import guild

    if guild.__file__ != str(released_code() / "guild/__init__.py"):
        raise SystemExit(f"This would record {guild.__file__}. Run it in {RELEASED}.")
