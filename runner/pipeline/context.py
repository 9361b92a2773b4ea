"""What the stages of one run share. Each part is made when first needed, the cheap ones first."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch
from torch import nn

from runner.compression.format import file as packed_file
from runner.compression.recipe.plan import Plan, make_plan
from runner.compression.runtime.modes import RuntimeMode, change_mode, single_mode
from runner.config.settings import Node, ResumeSettings, Settings
from runner.config.targets import import_plugins, instantiate
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.exporting.contract import Exporter
from runner.parsing.schema import structure
from runner.runs.checkpoints import start
from runner.runs.directory import RunDirectory
from runner.search import config as search_config
from runner.search.units import Recipes
from runner.workload.workload import Workload

if TYPE_CHECKING:
    from runner.training.scoring import Score
    from runner.training.trainers import Trainers

Split = Literal["val", "test"]


class Context:
    """`objects` are Trainer arguments from Python that a config can't hold."""

    def __init__(self, settings: Settings, run: RunDirectory, objects: Node | None = None) -> None:
        import_plugins(settings.plugins)
        self.settings, self.run, self.objects = settings, run, objects or {}
        self.recipe, self.search = search_config.read(settings.optimization)
        self.mode = _runtime_mode(settings.runtime.mode)
        self.workload = Workload(settings)
        self.has_trained = False

    def move(self, settings: Settings, run: RunDirectory, objects: Node) -> None:
        """Take other Trainer arguments, and the directory that goes with them."""
        self.trainers.configure(settings, run.path, objects)
        self.settings, self.run, self.objects = settings, run, objects
        self.workload.settings = settings

    @cached_property
    def plan(self) -> Plan:
        """The data, the model, its weights and the recipe, checked against each other."""
        data, model = self.workload.data, self.workload.model(None, {})
        recipe = Recipes(model, self.recipe).before_search() if self.search else self.recipe
        plan = make_plan(model, recipe, has_calibration=data.train is not None)
        self.workload.try_out(model)
        if self.search and self.settings.task == "plan":
            self.search.announce()
        return plan

    @cached_property
    def exporter(self) -> Exporter | None:
        node = self.settings.exporter
        return instantiate(node, "exporter") if node.get("_target_") else None

    @cached_property
    def trainers(self) -> "Trainers":
        from runner.training.trainers import Trainers

        return Trainers(self.settings, self.run.path, self.objects)

    @cached_property
    def score(self) -> "Score":
        from runner.training.scoring import find_score

        return find_score(self.workload.blank(), self.workload)

    def evaluate(self, model: nn.Module, split: Split, *, on_cpu: bool = False) -> dict[str, float]:
        """The model's metrics on a split, with the one that judges it also under "score"."""
        from runner.training.scoring import as_lightning, evaluate

        data = self.workload.data
        if (batches := getattr(data, split)) is None:
            return {}
        loop = self.score.loop or ("test" if split == "test" else "validate")
        module = as_lightning(model, self.workload)
        as_test = loop == "validate" and split == "test"
        trainer = self.trainers.for_scoring(on_cpu=on_cpu, as_test=as_test)
        metrics = evaluate(trainer, module, batches, loop, data.module)
        if as_test:
            metrics = {re.sub("^val_", "test_", name): value for name, value in metrics.items()}
        value = self.score.pick(metrics)
        return metrics if value is None else {**metrics, "score": value}

    def metadata(self) -> dict[str, Any]:
        """What travels in the packed file, so that it can read new inputs and name its answers."""
        info = self.workload.data.info
        return {"data": attrs.asdict(info)} if info else {}

    def reloaded(self) -> nn.Module:
        """A fresh model, filled from the packed file."""
        with change_mode(RuntimeMode.DEFAULT):
            return packed_file.load(self.run.packed, self.workload.blank()).eval()

    def model_in_use(self) -> tuple[nn.Module, Path | None]:
        """The packed model; or the weights that the `resume` rules choose. Also its file."""
        state = self.run.state()
        # After a training, the options have said where it starts, not which weights come out.
        resume = ResumeSettings() if self.has_trained else self.settings.resume
        if state and state.packed and self.run.packed.exists() and not resume.is_set:
            if (info := packed_file.read_metadata(self.run.packed).get("data")) is not None:
                self.workload.stored_info = structure(info, DataInfo, f"{self.run.packed}: data")
            return self.reloaded(), self.run.packed
        checkpoint = start.for_evaluation(self.run, self.settings, resume).checkpoint
        return self.workload.model(checkpoint).eval(), checkpoint.path if checkpoint else None


def _runtime_mode(name: str) -> RuntimeMode:
    try:
        mode = single_mode(name)
    except ValueError as error:
        raise UserError(f"runtime.mode: {error}") from error
    if mode == RuntimeMode.GPU and not torch.cuda.is_available():
        raise UserError('runtime.mode: "gpu" needs CUDA, and torch finds none. Choose cpu.')
    return mode
