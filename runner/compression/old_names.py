"""Keep the module paths of the first release importable, because pickled models name them."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "runner.compression"

# Old module: its place today, and those of its names that have changed.
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "blocks": ("runtime.fusion", {}),
    "config": ("recipe.config", {}),
    "frozen": ("attached.frozen", {}),
    "kernels": ("runtime.kernels", {}),
    "layers": ("tensor.layers", {}),
    "modes": ("runtime.modes", {}),
    "packed": ("tensor.packed", {"short": "round_to_fp16"}),
    "race": ("runtime.autotune", {}),
    "report": ("attached.report", {"Verdict": "ModuleStatus"}),
    "serving": ("runtime.dispatch", {"Runtime": "ModuleRuntime"}),
    "shadow": ("attached.shadow", {}),
    "stack": ("attached.stack", {}),
    "transforms": ("tensor.activations", {}),
}


class _OldModules(MetaPathFinder, Loader):
    """Answers an import of an old path with a module that looks each name up in its new place."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package == _PACKAGE and name in MOVED:
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        old_name = module.__name__.removeprefix(f"{_PACKAGE}.")
        place, renamed = MOVED[old_name]
        current = import_module(f"{_PACKAGE}.{place}")
        vars(module)["__getattr__"] = partial(_look_up, current, renamed)


def _look_up(module: ModuleType, renamed: dict[str, str], name: str) -> Any:
    return getattr(module, renamed.get(name, name))


def install() -> None:
    """Make the old paths importable, by adding a finder to `sys.meta_path`."""
    sys.meta_path.append(_OldModules())
