"""`pytorch_lightning` and `lightning.pytorch` are one code, but refuse each other's classes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD, _NEW = "pytorch_lightning", "lightning.pytorch"


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.split(".")[0] == _OLD else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.replace(_OLD, _NEW, 1))


@contextmanager
def as_new_lightning() -> Iterator[None]:
    """Users' code that is imported in this block gets the classes that our Trainer takes."""
    alias = _Alias()
    if getattr(sys.modules.get(_OLD), "__name__", _NEW) == _NEW:
        sys.meta_path.insert(0, alias)
    try:
        yield
    finally:
        if alias in sys.meta_path:
            sys.meta_path.remove(alias)
