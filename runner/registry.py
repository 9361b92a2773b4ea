"""Methods, kernels, objectives and exporters by name: entry points, and users' registrations."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from runner.errors import UserError, suggest

C = TypeVar("C", bound=type)


class Registry:
    """The classes of one entry point group, each imported on first use."""

    def __init__(self, group: str) -> None:
        self._group = group

    @cached_property
    def _entries(self) -> dict[str, Any]:
        # Once `importlib_metadata` is imported, the entry points found are of its own class.
        found = entry_points(group=self._group)
        return {entry.name: EntryPoint(entry.name, entry.value, entry.group) for entry in found}

    def names(self) -> list[str]:
        return sorted(self._entries)

    def get(self, name: str) -> Any:
        if name not in self._entries:
            raise UserError(f'"{name}" is not in {self._group}.{suggest(name, self.names())}')
        if isinstance(self._entries[name], EntryPoint):
            self._entries[name] = self._entries[name].load()
        return self._entries[name]

    def loaded_modules(self) -> list[str]:
        """Name the modules of the classes that have been registered in code, or used."""
        classes = [entry for entry in self._entries.values() if not isinstance(entry, EntryPoint)]
        return [cls.__module__ for cls in classes]

    def register(self, name: str) -> Callable[[C], C]:
        """A class decorator that makes the class available under `name`."""

        def add(cls: C) -> C:
            taken = self._entries.get(name)
            if taken is not None and _origin(taken) != _origin(cls):
                raise UserError(
                    f'"{name}" in {self._group} is already {_origin(taken)}. Choose another name.'
                )
            self._entries[name] = cls
            return cls

        return add


def _origin(entry: Any) -> str:
    if isinstance(entry, EntryPoint):
        return entry.value
    return f"{entry.__module__}:{entry.__qualname__}"


methods = Registry("runner.methods")
kernels = Registry("runner.kernels")
objectives = Registry("runner.objectives")
exporters = Registry("runner.exporters")
register_objective = objectives.register
register_method = methods.register
register_kernel = kernels.register
