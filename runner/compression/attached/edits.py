"""Edits change what a float module is made of, before its weights are compressed.

A pass looks at the whole model and decides on edits. Each edit is plain data and stays with its
module, so the packed file can record it, and `load` can repeat it on a fresh instance.
"""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import nn

# Pickled models hold their edits under this name.
_EDITS_ATTRIBUTE = "_compression_edits"
_CONTAINER_TYPES = (dict, OrderedDict, set, list)


class Edit(ABC):
    """A frozen attrs class whose fields are JSON data. `format/edits.py` lists the subclasses.

    Attributes:
        name: stands for the class in packed files.
    """

    name: ClassVar[str]

    @abstractmethod
    def apply(self, module: nn.Module) -> None:
        """Change the module, or raise a `UserError` if the edit does not fit it.

        Replace tensors and never write into them, or a `Snapshot` can't undo the edit.
        """

    def note(self) -> str | None:
        """Say what the module's row in the plan should tell the user, if anything."""
        return None


# By the name of the module.
Edits = Mapping[str, Sequence[Edit]]


def apply_edits(model: nn.Module, edits: Edits) -> None:
    """Make and record each edit that its module has not had yet."""
    for name, its_edits in edits.items():
        module = model.get_submodule(name)
        for edit in its_edits:
            if edit not in edits_of(module):
                edit.apply(module)
                vars(module)[_EDITS_ATTRIBUTE] = (*edits_of(module), edit)


def edits_of(module: nn.Module) -> tuple[Edit, ...]:
    """Return the edits that the module has had, in order."""
    edits: tuple[Edit, ...] = vars(module).get(_EDITS_ATTRIBUTE, ())
    return edits


class Snapshot:
    """Each module's class, attributes, children, hooks and tensors, but not the tensors' values."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = {module: type(module) for module in model.modules()}
        # Containers are refilled and not replaced, because the handles of hooks point at them.
        self._containers = [
            (container, copy.copy(container))
            for module in self._classes
            for container in _containers_of(module)
        ]

    def restore(self) -> None:
        for module, cls in self._classes.items():
            if type(module) is not cls:
                module.__class__ = cls
        for container, content in self._containers:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)


def _containers_of(module: nn.Module) -> list[Any]:
    """List the module's `__dict__`, and the private dicts, sets and lists in it."""
    private = [value for key, value in vars(module).items() if key.startswith("_")]
    return [vars(module), *(value for value in private if type(value) in _CONTAINER_TYPES)]


@contextmanager
def undone_afterwards(model: nn.Module) -> Iterator[None]:
    """Undo the edits that the block makes."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """Undo the edits that the block makes, if it raises."""
    snapshot = Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
