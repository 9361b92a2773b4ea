"""Offer the stages of a run as the calls of `Runner`. The command goes through it too."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs
from omegaconf import DictConfig
from torch import Tensor, nn

from runner.compression.runtime.modes import RuntimeMode
from runner.config.settings import PYTHON_OBJECT, Node, ResumeSettings, Settings, check, resolved
from runner.errors import UserError
from runner.pipeline import batch_digests
from runner.pipeline.context import Context
from runner.pipeline.saved_models import ModelInUse
from runner.pipeline.unused_keys import warn_of_objective
from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo, newest
from runner.runs.directory import RunDirectory
from runner.runs.inputs.tracker import InputTracker
from runner.runs.locating import directory_for
from runner.runs.opening import opened
from runner.runs.result import Result
from runner.system.atomic import write_text
from runner.training.heap import keep_freed_blocks

# The stages are imported where they are used, because they import Lightning, which takes seconds.


class Runner:
    """One run. It uses the same directory as the command does for the same config.

    `test`, `predict`, `export` and `benchmark` use the packed model if `optimize` has made one,
    else the newest checkpoint.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config = resolved(config)
        settings = check(self._config)
        self._snapshot = digests.snapshot()
        self._inputs = InputTracker(settings)
        run = self._directory_of(settings)
        with self._inputs.watching():
            self._context = Context(settings, run)
        self._has_trained = False

    @property
    def directory(self) -> Path:
        return self._context.run.path

    @property
    def trainer_builds(self) -> int:
        return self._context.trainers.builds

    def train(self, **trainer_arguments: Any) -> dict[str, float]:
        """Train the float model, or go on with it, and return its last metrics.

        The arguments count as overrides of `trainer`, so they can lead to another directory.
        A higher `max_epochs` after an earlier `train` continues from its last checkpoint.
        """
        self._override_trainer(trainer_arguments)
        with self._claimed():
            checkpoint = self._train()
        if checkpoint is None:
            return {}
        metrics = files.read(checkpoint.path).get("metrics", {})
        return {name: float(value) for name, value in metrics.items()}

    def optimize(self) -> nn.Module:
        """Finish the training, compress, and return the model as reloaded from the packed file."""
        context = self._context
        with self._claimed():
            from runner.pipeline.stages.keep import keep
            from runner.pipeline.stages.optimize import optimize

            run = context.run
            model, _ = optimize(run, self._train(), context.recipe, context.search, context.fitter)
            keep(run, model, context.settings, context.workload)
            return model

    def test(self) -> dict[str, float]:
        """Return the test metrics, with the one that judges the model also as "score"."""
        with self._using_model():
            context = self._context
            in_use = self._model_in_use()
            warn_of_objective(in_use.model, context.workload)
            context.scorer.compare_with(partial(context.saved_models.float_model, context.settings))
            metrics = context.scorer.metrics(in_use.model, "test")
            of_packed = in_use.path == context.run.packed
            context.trainers.loggers.log_evaluation(metrics, of_packed=of_packed)
            return metrics

    def predict(self) -> Tensor:
        """Return the outputs for `predict.input` or the test split, and write `predict.output`."""
        from runner.pipeline.stages.predict import output_path, predict

        context = self._context
        output = output_path(context.settings, context.run.path)
        with self._using_model():
            model, workload = context.saved_models.for_prediction(context.settings, self._resume())
            new_inputs = context.settings.predict.input
            return predict(model, new_inputs, output, workload, context.trainers)

    def _generate(self) -> list[str]:
        """Do `task=generate`, and return the texts."""
        from runner.pipeline.stages.generate import check_request, chosen_exporter, generate
        from runner.pipeline.stages.predict import output_path

        context = self._context
        settings = context.settings
        check_request(settings)
        output = output_path(settings, context.run.path)
        with self._using_model():
            exporter = None
            mode: RuntimeMode | None = context.mode
            if settings.generate.file:
                exporter = chosen_exporter(settings.generate.file, context.run, context.exporters)
            if exporter is not None:
                mode = None
            elif mode == RuntimeMode.INFERENCE_AUTO:
                mode = RuntimeMode.CPU  # It needs no floats, and one token at a time suits it.
            model, workload = context.saved_models.for_prediction(settings, self._resume(), mode)
            return generate(model, exporter, context.run, output, settings, workload)

    def export(self) -> Path:
        """Write the deployment file, check it against the torch model, and return its path."""
        from runner.pipeline.stages.export import export_in_use

        context = self._context
        with self._using_model():
            in_use = self._model_in_use()
            return export_in_use(in_use, context.run.packed, context.exporters, context.backends)

    def benchmark(self) -> dict[str, Any]:
        """Return parameters, MACs a sample, and each backend's latencies beside the float ones."""
        from runner.pipeline.stages.benchmark import benchmark

        context = self._context
        output_root = Path(context.settings.output_root)
        with self._using_model():
            model = self._model_in_use().model
            return benchmark(model, context.exporters, context.backends, output_root)

    def _run_all(self) -> Result:
        """Do `task=train`: every stage in turn."""
        with self._claimed():
            from runner.pipeline.run import run_stages

            result = run_stages(self._context)
            self._context.trainers.loggers.log_result(result)
            return result

    def _train(self) -> CheckpointInfo | None:
        from runner.pipeline.stages.train import train

        self._has_trained = True
        return train(self._context.run, self._context.fitter)[0]

    def _model_in_use(self) -> ModelInUse:
        return self._context.saved_models.in_use(self._context.settings, self._resume())

    def _resume(self) -> ResumeSettings:
        if self._has_trained:
            # The options have said where the training starts, not which weights come out of it.
            return ResumeSettings()
        return self._context.settings.resume

    def _identity(self, settings: Settings) -> fp.Identity:
        return fp.identity(settings, self._snapshot)

    def _directory_of(self, settings: Settings) -> RunDirectory:
        if settings.run:
            return RunDirectory(directory_for(settings))
        return RunDirectory(directory_for(settings, self._identity(settings)))

    @contextmanager
    def _using_model(self) -> Iterator[None]:
        """Work on a saved model. Data that is loaded here also serves a later `train`."""
        if self._context.settings.fresh and not self._has_trained:
            raise UserError("fresh=true reuses no saved model. Call train or optimize first.")
        with self._inputs.watching(), self._working():
            yield

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Lock the run directory, and keep Lightning's global changes inside the block."""
        from runner.workload.lightning.quiet import isolate_lightning

        keep_freed_blocks()
        with self._context.run.locked(), isolate_lightning():
            yield

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Check all that can be checked, and then make the directory this config's."""
        context = self._context
        inputs = self._inputs
        with inputs.watching():
            # Making these parts checks them, and needs no Lightning.
            _ = (context.plan, context.exporters)

            from runner.pipeline.checks import check_run

            with self._working():
                context.scorer.learn(context.probe_model)
                check_run(context.probe_model, context.fitter, context.recipe, context.search)
                del context.probe_model
                loaders = context.workload.data.loaders
                inputs.take_batches(partial(batch_digests.of_first_batches, loaders))
                with (
                    opened(context.run, self._config, inputs, self._snapshot),
                    context.fitter.tracking(),
                ):
                    yield

    def _override_trainer(self, arguments: Node) -> None:
        """Make Trainer arguments part of the config, and move to that config's directory."""
        context = self._context
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if not arguments:
            return
        objects = {key: value for key, value in arguments.items() if not _is_plain(value)}
        described = {key: {PYTHON_OBJECT: _described(value)} for key, value in objects.items()}
        trainer = {**self._config.get("trainer", {}), **arguments, **described}
        config = {**self._config, "trainer": trainer}
        settings = check(config)

        earlier_run = context.run
        continued = self._checkpoint_to_continue(settings)
        if continued is not None:
            # As a run of its own, so that the script finds both again when it is repeated.
            resume = ResumeSettings(load=str(continued.path))
            config |= {"weights": None, "resume": attrs.asdict(resume)}
            settings = check(config)

        run = self._directory_of(settings)
        kept = {k: value for k, value in context.trainer_objects.items() if k not in arguments}
        context.move(settings, run, kept | objects)
        self._inputs.settings = settings
        self._config = config
        if continued is not None and earlier_run.metrics.exists() and not run.metrics.exists():
            write_text(run.metrics, earlier_run.metrics.read_text(encoding="utf-8"))

    def _checkpoint_to_continue(self, settings: Settings) -> CheckpointInfo | None:
        """Find this object's last checkpoint, if `settings` only ask for more epochs."""
        old = self._context.settings
        if not self._has_trained or settings.run or settings.max_epochs <= old.max_epochs:
            return None
        if fp.differences(self._identity(old), self._identity(settings)) != ["trainer.max_epochs"]:
            return None
        return newest(files.scan(self._context.run.checkpoints))


def _is_plain(value: Any) -> bool:
    """Whether a config can hold the value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _described(value: Any) -> str:
    """Describe an object for the saved config and the fingerprint: its class and plain fields."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_described, value))
    if not hasattr(value, "__dict__"):
        return str(value)
    fields = {name: field for name, field in vars(value).items() if _is_plain(field)}
    return f"{type(value).__name__} {fp.fingerprint(fields)}"
