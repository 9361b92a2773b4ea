"""The outcome of a run, as the value that the stages make and the tables and the report read.

`result_file.py` stores it as result.json. docs/formats.md explains each key.
"""

from typing import Any, Literal

import attrs
from attrs import field, frozen

# How a stage got its output: from scratch, from a checkpoint, or without any work.
Outcome = Literal["ran", "resumed", "reused"]

# A table that shows one of these by a figure or a mark of its own can leave the note out.
NoteKind = Literal["lost_score", "slower", "not_smaller", "contended", "unsteady", "other"]


def _plausible(_: object, attribute: "attrs.Attribute[Any]", value: float) -> None:
    """Refuse a size or a time that no measurement gives. Ratios and log scales rely on this."""
    if not 1e-9 < value < 1e18:
        raise ValueError(f"{attribute.name} is {value!r}")


@frozen
class Note:
    """A sentence for the user, printed after the table."""

    text: str
    kind: NoteKind = "other"


@frozen(kw_only=True)
class Invocation:
    """How a run was asked for.

    Attributes:
        command: the line that repeats the run.
        recipe: the preset that the command chose, with its changes to it; None if it chose none.
    """

    command: str = ""
    recipe: str | None = None


@frozen(kw_only=True)
class TokenRate:
    """Tokens a second on `backend`. The other fields are as in `FileFigures`."""

    backend: str
    per_second: float = field(validator=_plausible)
    speedup: float = field(validator=_plausible)
    speedup_interval: tuple[float, float]
    unsteady: bool


@frozen(kw_only=True)
class TokenSpeed:
    """How fast a model that writes text reads `prompt_tokens` of them, and then generates."""

    prompt_tokens: int
    prompt: TokenRate
    generating: TokenRate


@frozen(kw_only=True)
class ModelFigures:
    """The float model, or the compressed model on its fastest checked backend.

    The latency of a compressed model may be an exported file's. Tables show `FileFigures`.
    """

    score: float | None
    val_score: float | None = None
    bytes: int = field(validator=_plausible)
    latency_ms: float = field(validator=_plausible)
    backend: str | None = None
    agreement: float | None = None
    tokens: TokenSpeed | None = None


@frozen(kw_only=True)
class FileFigures:
    """One file that the run wrote. Every figure is of that file, run on `backend`.

    Figures that the first release did not measure are None in its results.

    Attributes:
        parts: other files that `file` needs. `bytes` and `sha256` cover them too.
        score: on the test split.
        drop_error: the standard error of the difference from the float model's score.
        agreement: with the float model on the test split; 1 means the same answers.
        worst_agreement: that of the worst sample; for a classifier, of the worst class.
        speedup: over the fastest float runtime, from paired timings.
        speedup_interval: the 95% interval of `speedup`.
        unsteady: the timings stayed unsteady when they were taken again.
        tokens: for a model that writes text, its tokens a second.
        rejected: why this file's answers can't stand for the packed model's, if so.
        unfused: why each of these compressed modules computes in float.
        details: what the exporter says of how the file stores and computes.
    """

    file: str
    backend: str
    bytes: int = field(validator=_plausible)
    score: float | None = None
    drop_error: float | None = None
    agreement: float | None = None
    worst_agreement: float | None = None
    latency_ms: float = field(validator=_plausible)
    speedup: float = field(validator=_plausible)
    speedup_interval: tuple[float, float] | None = None
    unsteady: bool = False
    tokens: TokenSpeed | None = None
    rejected: str | None = None
    unfused: dict[str, str] = field(factory=dict)
    details: list[str] = field(factory=list)
    sha256: str | None = None
    parts: list[str] = field(factory=list)


@frozen(kw_only=True)
class UnmeasuredFile:
    """An exported file that has no runtime to be scored and timed in. See `FileFigures`."""

    file: str
    bytes: int = field(validator=_plausible)
    details: list[str] = field(factory=list)
    sha256: str | None = None
    parts: list[str] = field(factory=list)


@frozen
class FailedExport:
    """An exporter that wrote no file. A `transient` cause, such as a full disk, is tried again."""

    error: str
    transient: bool = False


ExportEntry = FileFigures | UnmeasuredFile | FailedExport


@frozen(kw_only=True)
class ModuleFigures:
    """One module that has parameters.

    Attributes:
        skipped: why it is float.
        note: what of its rule was not done.
        choice: the form that tuning chose for it.
        widths: its output channels before and after slimming.
        kernel, no_kernel: what runs it on the backend of `Result.optimized`, or why nothing does.
    """

    name: str
    type: str
    rule: str | None = None
    methods: list[str]
    bits: int
    sparsity: float
    bytes: int
    kernel: str | None = None
    skipped: str | None = None
    note: str | None = None
    no_kernel: str | None = None
    choice: str | None = None
    widths: tuple[int, ...] | None = None


@frozen(kw_only=True)
class KernelChoices:
    """The runtime mode, the kernel that it gave each module, and why others got none."""

    mode: str = ""
    kernels: dict[str, str] = field(factory=dict)
    reasons: dict[str, str] = field(factory=dict)


@frozen(kw_only=True)
class Timing:
    """The conditions of the race, and every contestant's median time.

    Attributes:
        input_shapes: of each tensor in the timed input.
        contended: other runs were working on this machine meanwhile.
    """

    batch_size: int = 1
    threads: int = 1
    tolerance: float = 0.01
    input_shapes: list[list[int]] = field(factory=list)
    contended: bool = False
    latency_ms: dict[str, float] = field(factory=dict)


@frozen(kw_only=True)
class BudgetCheck:
    """Whether the run keeps the budget of its search.

    Attributes:
        drop: of the packed model, on validation data.
        speedup: of the file whose speed the search aimed at, if it did.
        confidence: that the drop keeps `max_drop` on all data like the validation split.
    """

    max_drop: float | None
    max_bytes: int | None
    min_speedup: float | None = None
    minimize: str
    met: bool
    drop: float | None
    speedup: float | None = None
    noise: float | None
    confidence: float | None = None
    summary: list[str]


@frozen(kw_only=True)
class Result:
    """A finished run.

    Attributes:
        metric, mode: the score's name, and whether higher or lower is better.
        objective: the kind of task, which decides what agreement means.
        test_samples: how many samples the scores and agreements come from.
        packed, exports: the packed file, and each exporter's file by the exporter's name.
        ship: the name of the file to deploy; None if no file is better than the float model.
    """

    metric: str
    mode: Literal["max", "min"] = "max"
    objective: str | None = None
    test_samples: int | None = None
    baseline: ModelFigures
    optimized: ModelFigures
    packed: FileFigures
    exports: dict[str, ExportEntry] = field(factory=dict)
    ship: str | None = None
    modules: list[ModuleFigures] = field(factory=list)
    runtime: KernelChoices = KernelChoices()
    benchmark: Timing = Timing()
    search: BudgetCheck | None = None
    notes: list[Note] = field(factory=list)
    stages: dict[str, Outcome] = field(factory=dict)
    trainer_builds: int = 0
    invocation: Invocation = Invocation()

    @property
    def files(self) -> list[FileFigures]:
        """The packed file, then the exported ones."""
        exported = [entry for entry in self.exports.values() if isinstance(entry, FileFigures)]
        return [self.packed, *exported]

    @property
    def unmeasured_files(self) -> list[UnmeasuredFile]:
        return [entry for entry in self.exports.values() if isinstance(entry, UnmeasuredFile)]


@frozen
class Failure:
    """A run that began and could not finish."""

    error: str
    invocation: Invocation = Invocation()


def file_to_ship(files: list[FileFigures], float_bytes: int) -> str | None:
    """Choose the fastest file that gives the packed model's answers, and beats the float model.

    `files` begins with the packed file. It needs this package to run, so it has to be clearly
    faster than an exported file to be chosen. For a model that writes text, generating counts.
    """

    def speedup(file: FileFigures) -> float:
        return file.tokens.generating.speedup if file.tokens else file.speedup

    def is_a_gain(file: FileFigures) -> bool:
        return file.bytes < 0.95 * float_bytes or speedup(file) > 1.1

    def credited_speedup(file: FileFigures) -> float:
        if file is files[0]:
            return speedup(file) / 1.1
        return speedup(file)

    candidates = [file for file in files if file.rejected is None and is_a_gain(file)]
    if not candidates:
        return None
    return max(candidates, key=credited_speedup).file
