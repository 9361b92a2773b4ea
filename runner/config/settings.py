"""The keys of the composed config, with their types and ranges."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from attrs import evolve, field, fields_dict, frozen
from omegaconf import DictConfig

from runner.config.resolving import resolve_own_keys, unresolved
from runner.errors import UserError, refuse
from runner.parsing.schema import Count, Positive, Range, structure

# A config node that is instantiated: `_target_` and its arguments.
Node = dict[str, Any]
# The keys that name a file or folder which a training reads.
PATH_KEYS = ("weights", "data.path", "resume.load")
# The only key of a node that stands for an object given in Python, and describes it.
PYTHON_OBJECT = "python_object"
# Stands for the run directory, which is named after the config and so can't be part of it.
RUN_DIRECTORY = "<run directory>"
RUN_DIRECTORY_INTERPOLATION = "${hydra:runtime.output_dir}"
# Stands for "no limit" in counts of epochs and steps.
ENDLESS = 10**9
Task = Literal["train", "plan", "eval", "predict", "generate", "export", "benchmark", "report"]
FreeAxes = dict[str, tuple[int, ...]] | Literal["auto", "all"]


@frozen
class ResumeSettings:
    load: str | None = None
    load_epoch: Count | None = 0
    start_epoch: Positive | Literal["auto"] = "auto"
    start_batch: Count | None = None

    @property
    def rewind(self) -> list[Any] | None:
        """Return the options that move a run to another position, or None if none is set."""
        if self.start_epoch == "auto" and self.start_batch is None:
            return None
        return [self.load_epoch or 0, self.start_epoch, self.start_batch]

    @property
    def is_set(self) -> bool:
        return bool(self.rewind or self.load or self.load_epoch)


@frozen
class CheckpointSettings:
    every_n_steps: Positive | None = None
    every_seconds: Annotated[float, Range(above=0)] = 15.0
    keep_last: Positive = 2
    keep_best: Count = 2
    keep_epochs: tuple[Positive, ...] = ()


@frozen
class ObjectiveSettings:
    kind: str | None = None
    loss: Node | None = None
    metrics: dict[str, Node] = field(factory=dict)
    score: str | None = None
    mode: Literal["max", "min"] | None = None
    target: str | None = None
    outputs: Literal["logits", "probabilities"] = "logits"


@frozen
class PretrainStage:
    epochs: Positive
    model: Node = field(factory=dict)


@frozen
class CalibrationSettings:
    batches: Positive = 16


@frozen
class ExportSettings:
    free_axes: FreeAxes = "auto"


@frozen
class RuntimeSettings:
    mode: str = "inference_auto"
    weights: Literal["auto", "memory", "disk"] = "auto"


@frozen
class BenchmarkSettings:
    batch_size: Positive = 1
    threads: Positive = 1
    tolerance: Annotated[float, Range(0)] = 0.01


@frozen
class PredictSettings:
    input: str | None = None
    output: str | None = None


@frozen
class GenerateSettings:
    prompt: str | int | float | None = None
    max_tokens: Positive = 128
    chat: bool = False
    file: str | None = None


@frozen
class _TrainerLimits:
    """The Trainer arguments that the runner computes with, or that Lightning takes too loosely."""

    max_epochs: Annotated[int, Range(-1)] | None = None
    max_steps: Annotated[int, Range(-1)] | None = None
    accumulate_grad_batches: Positive | None = None
    num_nodes: Positive | None = None
    log_every_n_steps: Count | None = None
    check_val_every_n_epoch: Positive | None = None
    gradient_clip_val: Annotated[float, Range(0)] | None = None


@frozen(kw_only=True)
class Settings:
    """The whole config. docs/config.md describes each key."""

    task: Task = "train"
    name: str | int | float = "run"
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    output_root: str = "outputs"
    run: str | None = None
    fresh: bool = False
    weights: str | None = None
    plugins: tuple[str, ...] = ()
    compile: bool = False
    model: Node
    data: Node
    trainer: Node = field(factory=dict)
    optimizer: Node
    scheduler: Node = field(factory=dict)
    logger: Node = field(factory=dict)
    callbacks: dict[str, Node | None] = field(factory=dict)
    observers: tuple[str, ...] = ()
    optimization: Node = field(factory=dict)
    exporter: Node = field(factory=dict)
    exporters: dict[str, Node | None] = field(factory=dict)
    objective: ObjectiveSettings = ObjectiveSettings()
    pretrain: tuple[PretrainStage, ...] = ()
    resume: ResumeSettings = ResumeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    export: ExportSettings = ExportSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()
    predict: PredictSettings = PredictSettings()
    generate: GenerateSettings = GenerateSettings()

    @property
    def max_epochs(self) -> int:
        """Return `trainer.max_epochs`, or `ENDLESS` if there is no limit."""
        limit = self.trainer.get("max_epochs")
        if limit in (None, -1):
            return ENDLESS
        return int(limit)

    @property
    def exporter_nodes(self) -> dict[str, Node]:
        """Return the exporters by dotted key: those of `exporters`, or else `exporter`."""
        if self.exporters:
            return {f"exporters.{name}": node for name, node in self.exporters.items() if node}
        if self.exporter.get("_target_"):
            return {"exporter": self.exporter}
        return {}


TOP_LEVEL_KEYS = tuple(fields_dict(Settings))


def substituted(value: Any, old: str, new: str) -> Any:
    """Return a copy of nested values in which every string has `old` replaced by `new`."""
    if isinstance(value, dict):
        return {key: substituted(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [substituted(item, old, new) for item in value]
    if isinstance(value, str):
        return value.replace(old, new)
    return value


def resolved(config: DictConfig | Mapping[str, Any]) -> Node:
    """Return the job's config as plain values, with `RUN_DIRECTORY` for the run directory."""
    if isinstance(config, DictConfig):
        raw = unresolved(config)
    else:
        raw = {str(key): value for key, value in config.items() if key != "hydra"}
    for interpolation in (RUN_DIRECTORY_INTERPOLATION, "${hydra:run.dir}"):
        raw = substituted(raw, interpolation, RUN_DIRECTORY)
    return resolve_own_keys(raw)


def in_directory(settings: Settings, directory: Path) -> Settings:
    """Put the run directory where `RUN_DIRECTORY` stands in the model's and data's arguments."""
    model, data = substituted([settings.model, settings.data], RUN_DIRECTORY, str(directory))
    return evolve(settings, model=model, data=data)


def lookup(config: Node, key: str) -> Any:
    """Return the value at a dotted key, or None."""
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(part)
    return value


def is_under(key: str, *parents: str) -> bool:
    """Tell whether a dotted key is one of `parents`, or lies inside one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def check(config: Node) -> Settings:
    """Build `Settings` from a resolved config, and report all of its problems together."""
    trainer_problems = _trainer_problems(config)
    try:
        settings = structure(config, Settings, "")
    except UserError as error:
        raise UserError("\n".join([str(error), *trainer_problems])) from None
    refuse(trainer_problems)

    problems = _pretraining_problems(settings)
    # Work on an existing run needs only some of these files, and names one that it misses.
    if settings.task in ("train", "plan"):
        problems += _missing_files(config)
    refuse(problems)
    return settings


def _trainer_problems(config: Node) -> list[str]:
    limits = {key: lookup(config, f"trainer.{key}") for key in fields_dict(_TrainerLimits)}
    try:
        structure(limits, _TrainerLimits, "trainer")
    except UserError as error:
        return [str(error)]
    return []


def _pretraining_problems(settings: Settings) -> list[str]:
    epochs = sum(stage.epochs for stage in settings.pretrain)
    if not epochs or epochs < settings.max_epochs:
        return []
    return [
        f"pretrain: its {epochs} epochs count toward trainer.max_epochs={settings.max_epochs}, "
        "and leave none for the whole network. Raise that limit."
    ]


def _missing_files(config: Node) -> list[str]:
    problems = []
    for key in PATH_KEYS:
        path = lookup(config, key)
        if path is not None and not Path(str(path)).expanduser().exists():
            problems.append(f'{key}: "{path}" does not exist. Check the path.')
    return problems
