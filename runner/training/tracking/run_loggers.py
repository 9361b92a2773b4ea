"""The loggers of one run: built once in a process, and tied to one run of each tracker."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from runner.config.settings import RUN_DIRECTORY, Node, Settings, substituted
from runner.config.targets import instantiate, locate
from runner.errors import UserError
from runner.runs import json_files
from runner.runs.result import Result
from runner.system import signals
from runner.training.metrics_file import CsvLogger
from runner.training.tracking.figures import hyperparameters, result_figures
from runner.training.tracking.nodes import check_node, logger_nodes
from runner.training.tracking.services import Ending, Service, id_argument, service_of
from runner.training.tracking.tracker import Tracker

log = logging.getLogger(__name__)
# In the run directory: the id that each tracker has for this run.
IDS_FILE = "trackers.json"


class MutedLogger(DummyLogger):
    """Takes any call and records nothing, so that a module's `self.logger` can always be used."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = str(directory)

    @property
    def save_dir(self) -> str:
        return self._directory

    @property
    def log_dir(self) -> str:
        return self._directory

    @property
    def name(self) -> str:
        # A ModelCheckpoint of the user's writes below this name, away from our checkpoints.
        return "lightning"


class RunLoggers:
    """Only fits and final figures reach the trackers, so no two models share a metric's name.

    One process at a time has a tracker's run open: under DDP, the first rank during a fit, and
    the run's own process afterwards.
    """

    def __init__(self, settings: Settings, directory: Path, objects: list[Logger]) -> None:
        """`objects` are loggers that were built in Python. Their ids are the caller's business."""
        self._settings = settings
        self._directory = directory
        self._nodes = substituted(logger_nodes(settings), RUN_DIRECTORY, str(directory))
        self._csv: CsvLogger | None = None
        self._trackers: list[Tracker] = []

        for logger in objects:
            if isinstance(logger, CsvLogger):
                self._csv = logger
            else:
                self._trackers.append(Tracker(type(logger).__name__, Service(), logger))
        for path, node in self._nodes.items():
            target = locate(node, path)
            if isinstance(target, type) and issubclass(target, CsvLogger):
                self._csv = instantiate(node, path, save_dir=str(directory))
            else:
                self._trackers.append(Tracker(path, service_of(target)))

        # metrics.csv is written beside any other logger, because reports read it.
        if self._trackers and self._csv is None:
            self._csv = CsvLogger(str(directory))

    def check(self) -> None:
        for path, node in self._nodes.items():
            check_node(node, path)

    def muted(self) -> list[Logger]:
        """List the loggers for a Trainer whose metrics are not recorded."""
        if self._csv is None:
            return []
        return [MutedLogger(self._directory)]

    def for_fit(self) -> list[Logger]:
        """List the loggers for a fit's Trainer. A tracker that is not open is muted."""
        loggers: list[Logger] = []
        for tracker in self._trackers:
            if tracker.is_open and tracker.logger is not None:
                loggers.append(tracker.logger)
            else:
                loggers.append(MutedLogger(self._directory))
        if self._csv is not None:
            loggers.append(self._csv)
        return loggers

    @contextmanager
    def in_fit(self, stage: str) -> Iterator[None]:
        """Guard the trackers. A compressed model's metrics go under `finetune/`."""
        prefix = "finetune/" if stage == "finetune" else ""
        with ExitStack() as stack:
            for tracker in self._open_trackers():
                stack.enter_context(tracker.in_fit(prefix))
            yield

    @contextmanager
    def session(self, *, late: bool = False, ending: Ending = "success") -> Iterator[None]:
        """Open the trackers' runs for the block, and end them as it ends.

        A `late` session opens them only for figures or for its end. Until then other processes
        may use them, and by then it is too late to refuse a logger.
        """
        try:
            if not late:
                self._open_all(refuses=True)
            yield
        except (signals.Stopped, KeyboardInterrupt):
            ending = "stopped"
            raise
        except BaseException:
            ending = "failed"
            raise
        finally:
            # After a signal there is no time for that, and the first rank has said "stopped".
            if late and ending != "stopped":
                self._open_all(refuses=False)
            for tracker in self._trackers:
                tracker.close(ending)

    def log_result(self, result: Result) -> None:
        """Send the figures of the float model and of each file. Call this inside a session."""
        self._open_all(refuses=False)
        for tracker in self._open_trackers():
            tracker.log_figures(result_figures(result))

    def log_evaluation(self, metrics: Mapping[str, float], *, of_packed: bool) -> None:
        """Add a later evaluation to the trackers' runs, and leave their config as it is."""
        prefix = "eval/packed/" if of_packed else "eval/float/"
        self._open_all(refuses=False, sends_config=False)
        for tracker in self._open_trackers():
            tracker.log_figures({prefix + name: value for name, value in metrics.items()})
            tracker.close("success")

    def _open_trackers(self) -> list[Tracker]:
        return [tracker for tracker in self._trackers if tracker.is_open]

    def _open_all(self, *, refuses: bool, sends_config: bool = True) -> None:
        """With `refuses`, a logger that has never worked for this run must at least be built."""
        for tracker in self._trackers:
            if tracker.is_open:
                continue
            try:
                with tracker.service.exclusive(Path(self._settings.output_root)):
                    self._open(tracker)
            except Exception as error:
                is_unbuilt = isinstance(error, UserError) and tracker.logger is None
                if refuses and is_unbuilt and self._record_key(tracker) not in self._read_ids():
                    raise
                tracker.warn_once(error)
                continue
            tracker.is_open = True
            if sends_config:
                config = hyperparameters(self._settings)
                tracker.log_config(substituted(config, RUN_DIRECTORY, str(self._directory)))

    def _open(self, tracker: Tracker) -> None:
        """Continue the tracker's run, or start one and record its id."""
        if tracker.path not in self._nodes:
            tracker.service.open(tracker.logger)
            return

        ids = self._read_ids()
        key = self._record_key(tracker)
        run_id = ids.get(key)
        if tracker.logger is None:
            tracker.logger = self._build(tracker, run_id)
        try:
            tracker.service.open(tracker.logger)
        except Exception as error:
            if run_id is None or not tracker.service.has_lost_run(error):
                raise
            log.info("%s has no run %s, so a new one begins.", tracker.path, run_id)
            tracker.logger = self._build(tracker, None)
            tracker.service.open(tracker.logger)

        # An id that the config gives is not recorded, so it ends with that config.
        node = self._nodes[tracker.path]
        if id_argument(locate(node, tracker.path), node):
            run_id = tracker.logger.version
        if not isinstance(run_id, str | int | None):
            run_id = str(run_id)
        if key not in ids or ids[key] != run_id:
            json_files.write(self._directory / IDS_FILE, {"ids": {**ids, key: run_id}})

    def _build(self, tracker: Tracker, run_id: str | int | None) -> Logger:
        node = self._nodes[tracker.path]
        argument = id_argument(locate(node, tracker.path), node)
        if run_id is None:
            run_id = tracker.service.new_id()
        if argument is not None and run_id is not None:
            node = {**node, argument: run_id}

        defaults = tracker.service.defaults(node, self._directory, Path(self._settings.output_root))
        logger = instantiate(node, tracker.path, **defaults)
        if not isinstance(logger, Logger):
            raise UserError(f"{tracker.path}._target_: {node['_target_']} is no Lightning logger.")
        return logger

    def _record_key(self, tracker: Tracker) -> str:
        """Name the class too, because `logger` may be another tracker at the next start."""
        return f"{tracker.path}: {self._nodes[tracker.path]['_target_']}"

    def _read_ids(self) -> Node:
        """Return the recorded ids. Without a readable record, the trackers start new runs."""
        try:
            ids: Any = json_files.read(self._directory / IDS_FILE).get("ids")
        except json_files.NewerFormatError:
            raise
        except (FileNotFoundError, ValueError):
            return {}
        if not isinstance(ids, dict):
            return {}
        return ids
