"""Hold Trainer arguments until a Trainer is needed."""

import inspect
import logging
from typing import Any

from runner.errors import refuse, suggest

log = logging.getLogger(__name__)


class TrainerArgumentsCache:
    """Says whether the Trainer at hand was built from the current arguments.

    Attributes:
        is_trainer_args_identical: set it once a Trainer is built from `args`; a change clears it.
    """

    def __init__(self, **args: Any) -> None:
        self._check(args)
        self._args = {key: _copy(value) for key, value in args.items() if value is not None}
        self.is_trainer_args_identical = False

    @property
    def args(self) -> dict[str, Any]:
        """Return a copy, because Lightning appends to the lists that it is given."""
        return {key: _copy(value) for key, value in self._args.items()}

    def update(self, **args: Any) -> None:
        """Take new values. None leaves an argument as it is; see `unset`."""
        for key in self.changes(**args):
            if key in self._args:
                log.info("Trainer argument %s: %r -> %r", key, self._args[key], args[key])
            self._args[key] = _copy(args[key])
            self.is_trainer_args_identical = False

    def unset(self, key: str) -> None:
        """Give an argument back to Lightning's default."""
        self._check({key: None})
        if self._args.pop(key, None) is not None:
            self.is_trainer_args_identical = False

    def changes(self, **args: Any) -> list[str]:
        """List the names of those `args` that `update` would change."""
        self._check(args)
        return [
            key
            for key, value in args.items()
            if value is not None and not _same(self._args.get(key), value)
        ]

    def requires_update(self, **args: Any) -> bool:
        """Tell whether a Trainer for these arguments has yet to be built."""
        return bool(self.changes(**args)) or not self.is_trainer_args_identical

    @staticmethod
    def get_trainer_constructor_args() -> set[str]:
        """Return the names of a Trainer's arguments. This imports Lightning."""
        from lightning.pytorch import Trainer

        return set(inspect.signature(Trainer.__init__).parameters) - {"self"}

    def _check(self, args: dict[str, Any]) -> None:
        known = self.get_trainer_constructor_args()
        refuse(
            f"trainer.{key}: a Trainer takes no such argument.{suggest(key, sorted(known))}"
            for key in args
            if key not in known
        )


def _copy(value: Any) -> Any:
    """Copy nested lists and dicts, but not the objects in them."""
    if isinstance(value, list):
        return [_copy(item) for item in value]
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return value


def _same(old: Any, new: Any) -> bool:
    """Compare types too: `limit_train_batches=1` is one batch, and `1.0` is all of them."""
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return type(old) is type(new) and bool(old == new)
