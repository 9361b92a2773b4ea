"""The stages of a run, for Python callers. The command goes through here too."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
from omegaconf import DictConfig
from torch import Tensor, nn

from runner.config.settings import PYTHON_OBJECT, Node, ResumeSettings, check, resolved
from runner.pipeline.context import Context
from runner.runs import fingerprint as fp
from runner.runs.checkpoints import files
from runner.runs.directory import RunDirectory, directory_for
from runner.system.atomic import write_text
from runner.training.heap import keep_freed_blocks


class Runner:
    """One run. It uses the same directory as the command does for the same config.

    `test`, `predict`, `export` and `benchmark` use the packed model if `optimize` has made one,
    else the newest checkpoint.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config = resolved(config)
        settings = check(self._config)
        self._context = Context(settings, RunDirectory(directory_for(settings)))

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
        self._take(trainer_arguments)
        with self._claimed():
            from runner.pipeline.stages.train import train

            checkpoint = train(self._context)[0]
        metrics = files.read(checkpoint.path).get("metrics", {}) if checkpoint else {}
        return {name: float(value) for name, value in metrics.items()}

    def optimize(self) -> nn.Module:
        """Finish the training, compress, and return the model as reloaded from the packed file."""
        with self._claimed():
            from runner.pipeline.stages.optimize import optimize
            from runner.pipeline.stages.train import train

            optimize(self._context, train(self._context)[0])
            return self._context.reloaded()

    def test(self) -> dict[str, float]:
        """The metrics on the test split, with the one that judges the model also as "score"."""
        with self._working():
            return self._context.evaluate(self._context.model_in_use()[0], "test")

    def predict(self) -> Tensor:
        """The outputs for `predict.input` or the test split. Also writes `predict.output`."""
        from runner.pipeline.stages.predict import predict

        with self._working():
            return predict(self._context)

    def export(self) -> Path:
        """Write the deployment file, check it against the torch model, and return its path."""
        from runner.pipeline.stages.backends import export_in_use

        with self._working():
            return export_in_use(self._context)

    def benchmark(self) -> dict[str, Any]:
        """Parameters, MACs a sample, and each backend's latency percentiles and throughput."""
        from runner.pipeline.stages.measure import benchmark

        with self._working():
            return benchmark(self._context)

    def _run_all(self) -> dict[str, Any]:
        """`task=train`: every stage in turn. Returns the content of result.json."""
        with self._claimed():
            from runner.pipeline.stages.measure import measure
            from runner.pipeline.stages.optimize import optimize
            from runner.pipeline.stages.search import judged
            from runner.pipeline.stages.train import train

            checkpoint, trained = train(self._context)
            optimized = optimize(self._context, checkpoint)
            return {
                **judged(self._context, measure(self._context, checkpoint)),
                "stages": {"train": trained, "optimize": optimized},
                "trainer_builds": self.trainer_builds,
            }

    @contextmanager
    def _working(self) -> Iterator[None]:
        from runner.workload.lightning.quiet import isolate_lightning

        keep_freed_blocks()
        with self._context.run.locked(), isolate_lightning():
            yield

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        context = self._context
        # What can be checked without Lightning is checked before it is imported.
        context.plan, context.exporter  # noqa: B018
        from runner.pipeline.stages.train import check as check_training

        with self._working():
            check_training(context)
            context.run.claim(context.settings, self._config)
            yield

    def _take(self, arguments: Node) -> None:
        """Make Trainer arguments part of the config."""
        context = self._context
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if not arguments:
            return
        objects = {key: value for key, value in arguments.items() if not _is_plain(value)}
        described = {key: {PYTHON_OBJECT: _described(value)} for key, value in objects.items()}
        trainer = {**self._config.get("trainer", {}), **arguments, **described}
        config = {**self._config, "trainer": trainer}
        old, settings, earlier = context.settings, check(config), context.run
        changed = fp.differences(fp.identity(old), fp.identity(settings))
        longer = changed == ["trainer.max_epochs"] and settings.max_epochs > old.max_epochs
        done = files.scan(earlier.checkpoints) if longer and context.has_trained else []
        if continues := bool(done) and not settings.run:
            # As a run of its own, so that the script finds both again when it is repeated.
            last = max(done, key=lambda saved: saved.next).path
            config |= {"weights": None, "resume": attrs.asdict(ResumeSettings(load=str(last)))}
            settings = check(config)
        run = RunDirectory(directory_for(settings))
        kept = {key: value for key, value in context.objects.items() if key not in arguments}
        context.move(settings, run, kept | objects)
        self._config = config
        if continues and earlier.metrics.exists() and not run.metrics.exists():
            write_text(run.metrics, earlier.metrics.read_text(encoding="utf-8"))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _described(value: Any) -> str:
    """Stands for an object in the saved config and the fingerprint: its class and plain fields."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_described, value))
    fields = {k: v for k, v in getattr(value, "__dict__", {}).items() if _is_plain(v)}
    return (
        f"{type(value).__name__} {fp.fingerprint(fields)}"
        if hasattr(value, "__dict__")
        else str(value)
    )
