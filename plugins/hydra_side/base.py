"""Keep what Hydra hands to a sweeper or a launcher."""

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
    """The base of our sweepers and launchers. Hydra calls `setup` before it uses one."""

    context: HydraContext
    config: Any
    task: Any

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.context = hydra_context
        self.task = task_function
        self.config = config

    def worker(self, *, quiet: bool = False) -> "Worker":
        from runner.sweeps.worker import Worker

        return Worker(self.context, self.config, self.task, quiet)

    def overrides(self, params: DictConfig | None, arguments: list[str]) -> list[Override]:
        """Parse the sweeper's `params`, then the command line, which wins where both set a key."""
        from runner.errors import UserError

        parse = OverridesParser.create(self.context.config_loader).parse_overrides
        try:
            defaults = parse(list(_override_lines(params or {})))
        except HydraException as error:
            raise UserError(f"hydra.sweeper.params: {error}") from error
        given = parse(arguments)
        given_keys = {override.key_or_group for override in given}
        kept = [override for override in defaults if override.key_or_group not in given_keys]
        return kept + given


def _override_lines(params: Any, prefix: str = "") -> Iterator[str]:
    """Flatten `params`. Its keys are dotted in a file, and nested if from the command line."""
    for key, value in params.items():
        if isinstance(value, DictConfig):
            yield from _override_lines(value, f"{prefix}{key}.")
        elif value is None:
            yield f"{prefix}{key}=null"
        else:
            yield f"{prefix}{key}={value}"


def sweep_values(override: Override, most: int) -> list[str]:
    """Return the first values of a sweep, each as it is written in an override."""
    from runner.errors import UserError

    values = list(islice(override.sweep_string_iterator(), most))
    if not values:
        raise UserError(f"{override.input_line}: it gives no values.")
    return values
