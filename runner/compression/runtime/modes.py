"""Runtime modes: which implementation runs a compressed layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import STRICT, IntFlag

from runner.errors import UserError


class RuntimeMode(IntFlag, boundary=STRICT):
    """One way to run compressed layers or, joined with `|` or `+`, a mask of several.

    RAW: the reference implementation, for good. DEFAULT: the trainable reference implementation.
    CPU, GPU: kernels on packed weights. INFERENCE_AUTO: per layer, whatever measures fastest.
    """

    RAW = 0
    DEFAULT = 1
    CPU = 2
    GPU = 4
    INFERENCE_AUTO = 8

    def __add__(self, other: int) -> "RuntimeMode":
        return self | other

    __radd__ = __add__

    def __str__(self) -> str:
        return str(self.name).lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @classmethod
    def available_values(cls) -> list["RuntimeMode"]:
        """List the single modes, RAW included."""
        return list(cls.__members__.values())

    @classmethod
    def list_of_names(cls) -> list[str]:
        """List the names of the single modes, in lower case."""
        return [str(mode) for mode in cls.available_values()]

    @classmethod
    def from_string(cls, name: str) -> "RuntimeMode":
        """Return the mode called `name`, in any letter case."""
        if name.upper() not in cls.__members__:
            raise UserError(f'"{name}" is not a runtime mode. {_choices()}')
        return cls[name.upper()]

    @classmethod
    def is_single_mode(cls, value: object) -> bool:
        """Tell whether `value` is one mode, and not a mask of several."""
        return cls.is_combined_mode(value) and value in cls.available_values()

    @classmethod
    def is_combined_mode(cls, value: object) -> bool:
        """Tell whether `value` is a valid mask. A single mode is one."""
        if not isinstance(value, int) or isinstance(value, bool):
            return False
        return 0 <= value <= sum(cls.available_values())

    @staticmethod
    def mode_compatible(required: int, provided: int) -> bool:
        """Tell whether two masks share a mode, or either is RAW."""
        return bool(required & provided) or RuntimeMode.RAW in (required, provided)

    def is_supported_by(self, provided: int) -> bool:
        """Tell whether this mode is compatible with the mask `provided`."""
        return self.mode_compatible(self, provided)


# A context variable, so that one thread or task never sees another's mode.
_current = ContextVar("runtime_mode", default=RuntimeMode.DEFAULT)


def single_mode(mode: int | str) -> RuntimeMode:
    """Return the mode with this name or value. Refuse a mask of several."""
    if isinstance(mode, str):
        return RuntimeMode.from_string(mode)
    if not RuntimeMode.is_single_mode(mode):
        raise UserError(f"{mode} is not a single runtime mode. {_choices()}")
    return RuntimeMode(mode)


def current_mode() -> RuntimeMode:
    """Return the mode that a model is put in if it is compressed or loaded now."""
    return _current.get()


@contextmanager
def change_mode(mode: int | str) -> Iterator[RuntimeMode]:
    """Put every model that is compressed or loaded inside this block in `mode`."""
    token = _current.set(single_mode(mode))
    try:
        yield current_mode()
    finally:
        _current.reset(token)


def pause_wrapping() -> AbstractContextManager[RuntimeMode]:
    """Make models that are compressed or loaded inside this block RAW: no kernel takes them."""
    return change_mode(RuntimeMode.RAW)


def _choices() -> str:
    return f"Choose from: {', '.join(RuntimeMode.list_of_names())}."
