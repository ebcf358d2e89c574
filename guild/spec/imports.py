"""Imports agents' modules from a guild's folders, under the names that any other importer would use.

Ordinary names keep `from bank import Deposit`, in a test or a sibling module, the class that the agent
has. The price is that names can clash, so:

- Of two projects' modules with one name, the guild that was loaded last has the name. The other module
  is kept, and comes back as the same object when its guild is loaded again.
- An installed module is never displaced, so a stray `queue.py` beside a guild file breaks nothing. The
  folders go at the end of `sys.path`, and stay there for the sake of imports inside handlers.
"""

import filecmp
import importlib
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import glob
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from threading import RLock
from types import ModuleType

from guild.core.errors import DefinitionError, describe, did_you_mean

_Family = dict[str, ModuleType]
"""A top-level module and its submodules, as `sys.modules` has them."""

_lock = RLock()
_appended: set[str] = set()
"""The entries of `sys.path` that are there only because a guild named them."""
_brought: set[str] = set()
"""The top-level modules that were imported from guilds' folders."""
_displaced: dict[tuple[str, Path], _Family] = {}


class _LocalFirst:
    """Prefers a guild's modules to those of other projects on `sys.path`."""

    def __init__(self, local: dict[str, Path]) -> None:
        self._local = local

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._local or name in (*sys.stdlib_module_names, "guild") or _installed(name):
            return None
        found = PathFinder.find_spec(name, [str(self._local[name])])
        # A folder without `__init__.py` hides nothing: it may be the checkout of a package of that name.
        return found if found and found.origin else None


@contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Within this, a name that one of the folders has means that folder's module."""
    if not folders:
        yield
        return
    ours = [str(folder) for folder in folders]
    with _lock:
        local = _local_names(folders)
        aside = _displace(local, folders)
        others = [entry for entry in sys.path if entry in _appended and entry not in ours]
        sys.path[:] = [entry for entry in sys.path if entry not in _appended]
        added = [entry for entry in ours if entry not in sys.path]
        _appended.update(added)
        sys.path += added
        importlib.invalidate_caches()
        sys.meta_path.insert(0, finder := _LocalFirst(local))
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            sys.path += others
            _brought.update(local.keys() & sys.modules.keys())
            for name, home in aside:
                _reinstate(name, home)


def import_class(class_name: str, folders: Sequence[Path], kind: str = "class") -> object:
    """Call it while `searching` the folders. Raises `DefinitionError`."""
    module_name, _, attribute = class_name.rpartition(".")
    file = None if module_name == "guild" else _file_of(module_name, folders)
    if file and (rival := _installed_rival(module_name, file)):
        raise _clash(module_name, file, rival)
    try:
        module = importlib.import_module(module_name)
        found = getattr(module, attribute, None)
    except (Exception, SystemExit) as error:
        raise DefinitionError(_why_not(module_name, folders, error)) from error
    if file and not _is_copy(file, origin := getattr(module, "__file__", None)):
        raise _clash(module_name, file, origin or "another module")
    if found is None:
        hint = did_you_mean(attribute, dir(module))
        raise DefinitionError(f"The module {module_name!r} has no {kind} {attribute!r}.{hint}")
    return found


def _local_names(folders: Sequence[Path]) -> dict[str, Path]:
    """The top-level names that the folders can supply, each with the first folder that does."""
    return {
        Path(file).parts[0].removesuffix(".py"): folder
        for folder in reversed(folders)
        for pattern in ("*/*.py", "*.py")
        for file in glob(pattern, root_dir=folder)  # Unlike `Path.glob`, it passes over a folder that goes.
    }


def _displace(local: dict[str, Path], folders: Sequence[Path]) -> list[tuple[str, Path]]:
    """Take other projects' modules out of `sys.modules`, and put back those of these folders."""
    aside = []
    for name in ((local.keys() | _brought) & sys.modules.keys()) - {"guild", "__main__"}:
        family = {key: module for key, module in sys.modules.copy().items() if key.partition(".")[0] == name}
        home = _home(family)
        if home is None or home in folders or _is_installed(home):
            continue
        if str(home) in _appended or _file_of(name, folders):
            _displaced[name, home] = {key: sys.modules.pop(key) for key in family}
            aside.append((name, home))
    for name, home in local.items():
        _reinstate(name, home)
    return aside


def _reinstate(name: str, home: Path) -> None:
    if name not in sys.modules:
        sys.modules.update(_displaced.pop((name, home), {}))


def _home(family: _Family) -> Path | None:
    """Return the folder that these modules were imported from."""
    for name, module in family.items():
        if file := getattr(module, "__file__", None):
            depth = name.count(".") + (Path(file).stem == "__init__")
            return Path(file, *[os.pardir] * (depth + 1)).resolve()
    return None


def _is_installed(folder: Path) -> bool:
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    return folder.is_relative_to(standard) or folder.name in ("site-packages", "dist-packages")


def _sites() -> list[Path]:
    return [Path(entry) for entry in sys.path if _is_installed(Path(entry))]


def _installed(name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, [str(site) for site in _sites()])


def _file_of(module_name: str, folders: Sequence[Path]) -> str | None:
    stems = [os.path.join(folder, *module_name.split(".")) for folder in folders]
    files = (file for stem in stems for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    return next(filter(os.path.isfile, files), None)


def _installed_rival(module_name: str, file: str) -> str | None:
    """The installed module that the file would hide, unless that is the same project, installed."""
    top = module_name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return f"Python's own module {top!r}"
    rival = _installed(top)
    if rival and rival.origin and not _is_copy(file, _file_of(module_name, _sites())):
        return f"the installed {rival.origin}"
    return None


def _is_copy(file: str, other: str | None) -> bool:
    return other is not None and os.path.isfile(other) and filecmp.cmp(file, other, shallow=False)


def _clash(module_name: str, file: str, rival: str) -> DefinitionError:
    return DefinitionError(
        f"The name {module_name!r} of {file} clashes with {rival}. "
        "Rename your module or its folder, or change import_paths."
    )


def _why_not(module_name: str, folders: Sequence[Path], error: BaseException) -> str:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and f"{module_name}.".startswith(f"{missing}."):
        package = missing.rpartition(".")[0]
        places = getattr(sys.modules.get(package), "__path__", ()) if package else map(str, folders)
        nearby = [module.name for module in pkgutil.iter_modules(list(places), package and f"{package}.")]
        hint = did_you_mean(missing, [*nearby, "guild"]) or " Install it, or add its folder to import_paths."
        return f"There is no module {missing!r}.{hint}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"Importing {module_name!r} failed{where} with {describe(error)}"
