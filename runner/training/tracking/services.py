"""What particular trackers need beyond Lightning's `Logger` interface."""

import csv
import inspect
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from runner.config.settings import Node
from runner.errors import require
from runner.system import locks

# How this process's part of a run ended. "continuing" hands the run on to another process.
Ending = Literal["success", "failed", "stopped", "continuing"]

# The arguments under which loggers take the id of a run to continue, the most telling first.
_ID_ARGUMENTS = ("run_id", "id", "experiment_key", "run_hash", "version")
_MLFLOW_STATUS = {
    "success": "FINISHED",
    "failed": "FAILED",
    "stopped": "KILLED",
    "continuing": "RUNNING",
}
_MLFLOW_LONGEST_TEXT = 250


class Service:
    """The treatment that any Lightning logger gets."""

    def check_installed(self) -> None:
        """Raise a `UserError` that says what to install."""

    def defaults(self, node: Node, directory: Path, output_root: Path) -> Node:
        """Return values for the keys that a logger's config lists as null."""
        return {"save_dir": str(directory)}

    def new_id(self) -> str | None:
        """Make the id of a new run, or return None to leave that to the tracker."""
        return None

    def exclusive(self, output_root: Path) -> AbstractContextManager[None]:
        """Keep other jobs from opening the tracker at the same time, if that could fail."""
        return nullcontext()

    def open(self, logger: Any) -> None:
        """Start the tracker's run, or go on with it. Loggers do so when they are first used."""
        getattr(logger, "experiment", None)

    def has_lost_run(self, error: Exception) -> bool:
        """Tell whether an error of `open` means that the tracker knows no run with that id."""
        return False

    def new_hyperparameters(self, logger: Any, values: Node) -> Node:
        """Return the values in a form that `log_hyperparams` accepts, also after a restart."""
        return values

    def close(self, logger: Any, ending: Ending) -> None:
        if ending in ("success", "continuing"):
            logger.finalize("success")
        else:
            logger.finalize("failed")


class Mlflow(Service):
    def check_installed(self) -> None:
        require("mlflow", "mlflow")

    def defaults(self, node: Node, directory: Path, output_root: Path) -> Node:
        """Without a tracking URI, keep one store for all runs of `output_root`."""
        defaults = {"save_dir": str(directory), "run_name": directory.name}
        defaults["tracking_uri"] = os.environ.get("MLFLOW_TRACKING_URI", "")
        if not defaults["tracking_uri"] and node.get("tracking_uri", "") is None:
            root = output_root.absolute()
            defaults["tracking_uri"] = f"sqlite:///{root.as_posix()}/mlflow.db"
            defaults["artifact_location"] = (root / "mlflow-artifacts").as_uri()
        return defaults

    @contextmanager
    def exclusive(self, output_root: Path) -> Iterator[None]:
        # The jobs of a sweep would each create the same tables and the same experiment.
        output_root.mkdir(parents=True, exist_ok=True)
        with locks.held(output_root / ".mlflow.lock", "another run to open MLflow"):
            yield

    def open(self, logger: Any) -> None:
        lightning_log = logging.getLogger(MLFlowLogger.__module__)
        lightning_log.addFilter(_is_worth_a_warning)
        try:
            logger.experiment.update_run(logger.run_id, status="RUNNING")
        finally:
            lightning_log.removeFilter(_is_worth_a_warning)

    def has_lost_run(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"

    def new_hyperparameters(self, logger: Any, values: Node) -> Node:
        """MLflow never changes a parameter, so this writes another value as a tag instead."""
        client = logger.experiment
        stored = client.get_run(logger.run_id).data.params
        new = {}
        for key, value in _flatten_dict(values).items():
            name = _mlflow_name(key)
            text = str(value)[:_MLFLOW_LONGEST_TEXT]
            if name not in stored:
                new[name] = text
            elif stored[name] != text:
                client.set_tag(logger.run_id, _mlflow_name(f"changed/{name}"), text)
        return new

    def close(self, logger: Any, ending: Ending) -> None:
        logger.finalize(_MLFLOW_STATUS[ending])


class Wandb(Service):
    def check_installed(self) -> None:
        require("wandb", "wandb")

    def defaults(self, node: Node, directory: Path, output_root: Path) -> Node:
        return {"save_dir": str(directory), "name": directory.name}

    def new_id(self) -> str:
        # The logger continues only a run whose id it was given.
        return secrets.token_hex(6)

    def close(self, logger: Any, ending: Ending) -> None:
        """Finish the run too. Lightning does not, and the process's next job would join it."""
        super().close(logger, ending)
        run = logger.experiment
        logger._experiment = None
        run.finish(exit_code=int(ending in ("failed", "stopped")))


class LightningCsv(Service):
    def open(self, logger: Any) -> None:
        """Keep the rows of earlier starts, which Lightning's writer deletes when it is made."""
        path = Path(logger.log_dir, "metrics.csv")
        rows = []
        if path.exists():
            with path.open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            path.unlink()

        logger._experiment = None
        for row in rows:
            # A kill can leave half a line at the end.
            if None not in row.values():
                logger.experiment.log_metrics(row, row["step"])
        logger.save()


_SERVICES: dict[type, Service] = {
    MLFlowLogger: Mlflow(),
    WandbLogger: Wandb(),
    CSVLogger: LightningCsv(),
}


def service_of(target: Any) -> Service:
    """Find the treatment for a logger's class, or for a function that makes a logger."""
    for base in getattr(target, "__mro__", ()):
        if base in _SERVICES:
            return _SERVICES[base]
    return Service()


def id_argument(target: Any, node: Node) -> str | None:
    """Name the argument that takes a run's id. None if there is none, or the config gives an id."""
    if any(node.get(name) is not None for name in _ID_ARGUMENTS):
        return None
    accepted = argument_names(target)
    return next((name for name in _ID_ARGUMENTS if name in accepted), None)


def argument_names(target: Any) -> set[str]:
    """Collect a constructor's arguments, with those that `**kwargs` passes on to its bases."""
    constructors = [target]
    if isinstance(target, type):
        constructors = [
            vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)
        ]

    names: set[str] = set()
    for constructor in constructors:
        declared = inspect.signature(constructor).parameters
        names.update(declared)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            break
    return names


def _is_worth_a_warning(record: logging.LogRecord) -> bool:
    """Lightning warns when it creates an experiment, which every first run does."""
    return not record.getMessage().endswith("not found. Creating it.")


def _mlflow_name(key: str) -> str:
    """Replace what MLflow refuses in a name: a rule's `*`, and parts that look like paths."""
    allowed = re.sub(r"[^\w./ -]", "_", key)[:_MLFLOW_LONGEST_TEXT]
    return "/".join(part.strip(".") or "_" for part in allowed.split("/"))
