"""What Hydra hands to a sweeper or a launcher."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

if TYPE_CHECKING:
    from runner.sweeps.worker import Worker


class Configured:
    context: HydraContext
    config: Any
    task: Any

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.context, self.task, self.config = hydra_context, task_function, config

    def worker(self, *, quiet: bool = False) -> "Worker":
        from runner.sweeps.worker import Worker

        return Worker(self.context, self.config, self.task, quiet)

    def overrides(self, params: DictConfig | None, arguments: list[str]) -> list[Override]:
        """The sweeper's `params`, then the command line, which replaces those of the same key."""
        from runner.errors import UserError

        parse = OverridesParser.create(self.context.config_loader).parse_overrides
        try:
            defaults = parse(list(_lines(params or {})))
        except HydraException as error:
            raise UserError(f"hydra.sweeper.params: {error}") from error
        given = parse(arguments)
        keys = {override.key_or_group for override in given}
        return [override for override in defaults if override.key_or_group not in keys] + given


def _lines(params: Any, prefix: str = "") -> Iterator[str]:
    """Keys are dotted in a file, and nested when they come from the command line."""
    for key, value in params.items():
        if isinstance(value, DictConfig):
            yield from _lines(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={'null' if value is None else value}"


def values(override: Override, most: int) -> list[str]:
    """The first values of a sweep, each as it is written in an override."""
    from runner.errors import UserError

    if found := list(islice(override.sweep_string_iterator(), most)):
        return found
    raise UserError(f"{override.input_line}: it gives no values.")
