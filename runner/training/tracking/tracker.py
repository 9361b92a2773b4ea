"""One logger of a run, behind a guard: its failures cost a warning, and never the run."""

import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from runner.config.settings import Node
from runner.console import FILE_ONLY
from runner.training.tracking.services import Ending, Service
from runner.workload.lightning.hooks import replaced

log = logging.getLogger(__name__)

# A client may retry for minutes before it fails. So a tracker that failed is left alone for at
# least this long, and for long enough that its failures take only this share of the time.
_SHORTEST_PAUSE_SECONDS = 60
_FAILING_SHARE = 0.05
# What Lightning calls during a fit, beside the methods that get a treatment of their own.
_OTHER_CALLS = ("save", "log_graph", "after_save_checkpoint")


class Tracker:
    """Passes calls on to a logger, once there is one.

    Attributes:
        path: its key in the config, for messages.
        logger: None until it is built.
        is_open: the tracker's run has started, and this process has not ended it.
    """

    def __init__(self, path: str, service: Service, logger: Logger | None = None) -> None:
        self.path = path
        self.service = service
        self.logger = logger
        self.is_open = False
        self._config_keys: set[str] = set()
        self._has_warned = False
        self._paused_until = 0.0

    def log_config(self, config: Node) -> None:
        assert self.logger is not None
        self._config_keys = set(config)
        self._attempt(self._log_hyperparameters, self.logger.log_hyperparams, config)

    def log_figures(self, figures: Mapping[str, float]) -> None:
        """Log final figures. They are worth a try even if the tracker has just failed."""
        assert self.logger is not None
        self._attempt(self.logger.log_metrics, dict(figures), step=0)
        self._attempt(self.logger.save)

    def close(self, ending: Ending) -> None:
        if self.is_open:
            self.is_open = False
            self._attempt(self.service.close, self.logger, ending)

    @contextmanager
    def in_fit(self, prefix: str) -> Iterator[None]:
        """Guard the calls of a Trainer, and put `prefix` before the metrics' names.

        The methods are replaced on the logger itself, so that a module's `self.logger` has the
        class and the further methods that its author expects.
        """
        logger = self.logger
        assert logger is not None
        methods: dict[str, Callable[..., None]] = {
            "log_metrics": partial(self._log_in_fit, logger.log_metrics, prefix),
            "log_hyperparams": partial(self._log_modules_hyperparameters, logger.log_hyperparams),
            # A Trainer would end the tracker's run after each stage.
            "finalize": lambda *args, **kwargs: None,
        }
        for name in _OTHER_CALLS:
            methods[name] = partial(self._unless_paused, getattr(logger, name))

        with ExitStack() as stack:
            for name, method in methods.items():
                stack.enter_context(replaced(logger, name, method))
            yield

    def warn_once(self, error: BaseException) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        cause = str(error).partition("\n")[0]
        log.warning(
            "%s failed (%s: %s). The run goes on, and the tracker may miss some of it.",
            self.path,
            type(error).__name__,
            cause,
        )
        log.info("The tracker's traceback", exc_info=error, extra=FILE_ONLY)

    def _log_in_fit(
        self,
        log_metrics: Callable[..., None],
        prefix: str,
        metrics: Mapping[str, Any],
        step: int | None = None,
    ) -> None:
        prefixed = {prefix + name: value for name, value in metrics.items()}
        self._unless_paused(log_metrics, prefixed, step=step)

    def _log_modules_hyperparameters(
        self, log_hyperparams: Callable[..., None], params: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Log what `save_hyperparameters` kept, unless it would replace a group of the config."""
        if not isinstance(params, Mapping):
            params = vars(params)
        own = {key: value for key, value in params.items() if key not in self._config_keys}
        self._unless_paused(self._log_hyperparameters, log_hyperparams, own, *args, **kwargs)

    def _log_hyperparameters(
        self, log_hyperparams: Callable[..., None], values: Node, *args: Any, **kwargs: Any
    ) -> None:
        log_hyperparams(self.service.new_hyperparameters(self.logger, values), *args, **kwargs)

    def _unless_paused(self, call: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        started = time.monotonic()
        if started < self._paused_until or self._attempt(call, *args, **kwargs):
            return
        now = time.monotonic()
        self._paused_until = now + max(_SHORTEST_PAUSE_SECONDS, (now - started) / _FAILING_SHARE)

    def _attempt(self, call: Callable[..., None], /, *args: Any, **kwargs: Any) -> bool:
        """Make a call, and return whether it succeeded."""
        # Clients draw names and delays at random. That must not change what the training draws.
        random_state = random.getstate()
        try:
            call(*args, **kwargs)
        except Exception as error:
            self.warn_once(error)
            return False
        finally:
            random.setstate(random_state)
        return True
