"""Run a fit in this process, or in one process for each device."""

from contextlib import AbstractContextManager
from pathlib import Path

import attrs

from runner.config.settings import Node, Settings
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, newest
from runner.training import distributed, fit_process
from runner.training.fit import Fit
from runner.training.scoring import Score
from runner.training.trainers import Trainers
from runner.workload.workload import Workload


@attrs.frozen
class Fitter:
    """What all fits of a run have in common. `trainer_objects` are arguments given in Python."""

    settings: Settings
    directory: Path
    workload: Workload
    trainers: Trainers
    trainer_objects: Node
    score: Score

    def is_distributed(self) -> bool:
        nodes, devices = self.trainers.processes()
        return nodes * devices > 1 or self.trainers.wants_ddp()

    def tracking(self) -> AbstractContextManager[None]:
        """Keep the trackers' runs open for a block. Under DDP, a fit's first rank opens them."""
        return self.trainers.loggers.session(late=self.is_distributed())

    def run_fit(self, fit: Fit) -> CheckpointInfo:
        """Train to the end of `fit`, and return its last checkpoint."""
        if self.is_distributed():
            nodes, devices = self.trainers.processes()
            job = distributed.DistributedFit(
                settings=self.settings,
                directory=self.directory,
                trainer_objects=self.trainer_objects,
                fit=fit,
                nodes=nodes,
                devices=devices,
            )
            distributed.launch(job)
        else:
            fit_process.run_fit(self.settings, self.workload, self.trainers, fit)

        written = [saved for saved in files.scan(fit.folder) if saved.epoch <= fit.last_epoch]
        last = newest(written)
        if last is None or last.batch is not None or last.pretrain != fit.pretrain:
            raise UserError(
                f"trainer: its limits left no step for the {fit.stage} stage. "
                "Raise trainer.max_steps or trainer.limit_train_batches."
            )
        return last
