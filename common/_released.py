"""Keeps the import paths of earlier releases working. The project itself uses none of them."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = {
    "common.run": ["charts", "checkpoint", "folder", "health", "records", "stage", "stopping"],
    "common.privileged": ["embedding", "memory", "skills", "writer"],
}
_MODULES = {f"common.{name}": f"{package}.{name}" for package, names in _PACKAGES.items() for name in names}
_NAMES = {  # by the old module: the new one, and the names that moved there
    "common.settings": ("common.run", ["main", "parse"]),
    "common.episodes": ("common.run.metrics", ["summarize", "wilson_interval"]),
    "common.models": ("common.run.origins", ["resolve", "shipped_name", "fingerprint", "identity", "check_teacher"]),
}


class _MovedModules(MetaPathFinder, Loader):
    """An old path gives the very same module as the new one, so a patch to either shows in both."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


def moved_from(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds the names that it once had."""
    home, names = _NAMES[module]

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [*names, *(other for other in vars(sys.modules[module]) if other[0] != "_")]
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(home), name)

    return find


sys.meta_path.insert(0, _MovedModules())
