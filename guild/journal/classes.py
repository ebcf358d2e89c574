"""How a journal names a class, and finds it again."""

import sys


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}".replace(" ", "")


def loaded_class(path: str, base: type) -> type | None:
    """Looks only among classes that this process has already defined. Redis never causes an import."""
    module, _, qualified = path.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualified)
    if isinstance(found, type):
        return found
    # Of two classes of one name, as a function makes on each call, the later is found.
    candidates = [base]
    while candidates:
        if path_of(cls := candidates.pop()) == path:
            return cls
        candidates += type.__subclasses__(cls)
    return None
