"""Give users' code `lightning.pytorch` where it imports `pytorch_lightning`.

The two packages hold the same code, but the Trainer of one refuses the classes of the other.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD = "pytorch_lightning"
_NEW = "lightning.pytorch"


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname.split(".")[0] != _OLD:
            return None
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        new_name = module.__name__.replace(_OLD, _NEW, 1)
        sys.modules[module.__name__] = import_module(new_name)


@contextmanager
def as_new_lightning() -> Iterator[None]:
    """Apply the alias to the imports in this block, unless the real old package is in use."""
    importer = _AliasImporter()
    imported = sys.modules.get(_OLD)
    if imported is None or imported.__name__ == _NEW:
        sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        if importer in sys.meta_path:
            sys.meta_path.remove(importer)
