"""What a run tells the user after its table: each loss, and the next thing to try."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from runner.compression.attached.shadow import stacks_of
from runner.compression.recipe.widths import untraced_notes
from runner.console.text import first_few
from runner.exporting.contract import Exporter
from runner.report.figures import score_drop
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.runs.result import FailedExport, FileFigures, Note, Result
from runner.workload.origin import weights_origin
from runner.workload.workload import Workload

# With many samples any drop is beyond noise. One below this share of the score is no news.
_LEAST_DROP = 0.001
# Where the noise is not known, a drop counts from this share of the score.
_LEAST_DROP_WITHOUT_ERROR = 0.01
# A float weight with this share of exact zeros was pruned on purpose.
_PRUNED_FROM = 0.1

NO_BATCH_AXIS = (
    "No axis of the inputs holds samples that the model answers one by one, so it is timed and "
    "exported on the whole first test batch, whatever benchmark.batch_size is."
)


def about_the_setup(
    workload: Workload, float_model: nn.Module, checkpoint: CheckpointInfo | None
) -> list[Note]:
    """Say where the figures mean something other than a reader would assume."""
    texts = []
    loaders = workload.data.loaders
    if loaders.test is loaders.val:
        texts.append(
            "The data has no test split, so the scores are on its validation split. "
            "Add a test_dataloader for scores that no choice was made on."
        )
    origin = weights_origin(float_model)
    if origin is not None and origin.untrained:
        texts.append(
            f"{origin.source} has no weights for {', '.join(origin.untrained[:4])}, and they were "
            "not trained, so the float model's score means nothing. Raise trainer.max_epochs, or "
            "choose a model that was fine-tuned for this task."
        )
    if origin is None and checkpoint is None:
        texts.append(
            "The weights are those that the model's class gave it. Unless it loads its own, "
            "give weights=FILE or raise trainer.max_epochs."
        )
    if workload.layout.runs_whole_step:
        texts.append(
            "The latencies are of the module's whole step. To time the network alone, call it "
            "as self(x) in the step."
        )
    if not workload.samples.batch_axes.exist:
        texts.append(NO_BATCH_AXIS)
    return [Note(text) for text in texts]


def about_the_test_split(workload: Workload, samples: int) -> list[Note]:
    least = workload.task.objective.least_samples
    if samples >= least:
        return []
    text = (
        f"The test split has {samples} samples, and the agreement of {workload.task.kind} "
        f"models says little with fewer than {least}. Give it more data."
    )
    return [Note(text)]


def about_the_packed_file(
    run: RunDirectory, float_model: nn.Module, packed_model: nn.Module
) -> list[Note]:
    """Say what was lost on the way into the file, besides the score."""
    state = run.state()
    texts = [] if state is None else list(state.packed_notes)
    texts += untraced_notes(packed_model)
    lost = dict(_lost_zeros(float_model, packed_model))
    if lost:
        name = next(iter(lost))
        where = first_few([f'"{one}"' for one in lost], 1)
        texts.append(
            f"Sparsity was lost in {where}: {lost[name]:.0%} of its float weights are "
            "zero, and not all of them stayed so. To keep them, add "
            f"prune.sparsity={lost[name]:.2f} to its rule."
        )
    return [Note(text) for text in texts]


def about_the_figures(result: Result, exporters: Mapping[str, Exporter]) -> list[Note]:
    """Say where the result is worse than the float model, or can't be trusted."""
    return [
        *_lost_score(result),
        *_failed_exports(result, exporters),
        *_rejected_files(result),
        *_lost_speed(result),
        *_lost_size(result),
    ]


def _lost_zeros(float_model: nn.Module, packed_model: nn.Module) -> Iterator[tuple[str, float]]:
    """Yield each pruned module that lost zeros, with the share of zeros that it had."""
    for name, module in packed_model.named_modules():
        for parameter in stacks_of(module):
            with torch.no_grad():
                were_zero = getattr(float_model.get_submodule(name), parameter) == 0
                sparsity = float(were_zero.sum() / were_zero.numel())
                if sparsity >= _PRUNED_FROM and _fills_zeros(getattr(module, parameter), were_zero):
                    yield name, sparsity


def _fills_zeros(weight: Tensor, were_zero: Tensor) -> bool:
    if weight.shape == were_zero.shape:
        return bool(weight[were_zero].any())
    # A slimmed weight has other places, and may have lost the very channels that were zero.
    return bool((weight == 0).float().mean() < were_zero.float().mean() / 2)


def _is_beyond_noise(file: FileFigures, result: Result) -> bool:
    before = result.baseline.score
    drop = score_drop(result, file)
    if before is None or drop is None:
        return False
    if file.drop_error is None:
        return drop > _LEAST_DROP_WITHOUT_ERROR * abs(before)
    return drop > max(2 * file.drop_error, _LEAST_DROP * abs(before))


def _lost_score(result: Result) -> Iterator[Note]:
    """An exported file inherits the packed file's loss, so one note serves both."""
    for file in result.files:
        if file.rejected or not _is_beyond_noise(file, result):
            continue
        noise = ""
        if file.drop_error is not None:
            noise = f", which is beyond noise (standard error {file.drop_error:.2g})"
        yield Note(
            f"The score got worse: {file.file} takes the test {result.metric} from "
            f"{result.baseline.score:.4g} to {file.score:.4g}{noise}. To lose less, give sensitive "
            "modules more bits, more channels or float inputs, raise optimization.finetune.epochs, "
            "or search with a small optimization.max_drop, in optimization=auto or fast.",
            "lost_score",
        )
        return


def _failed_exports(result: Result, exporters: Mapping[str, Exporter]) -> Iterator[Note]:
    for name, entry in result.exports.items():
        if isinstance(entry, FailedExport):
            yield Note(f"The export to {exporters[name].file_name} failed: {entry.error}")


def _rejected_files(result: Result) -> Iterator[Note]:
    for file in result.files:
        if file.rejected:
            yield Note(f"{file.file} does not count: {file.rejected}. Check it before you ship it.")


def _lost_speed(result: Result) -> Iterator[Note]:
    counted = [file for file in result.files if not file.rejected]
    fastest = max(counted, key=lambda file: file.speedup)
    if fastest.tokens:
        yield from _lost_tokens(counted)
    elif fastest.speedup_interval and fastest.speedup_interval[1] < 1:
        yield Note(
            f"The compressed model is slower than float {result.baseline.backend} here: "
            f"{fastest.file} takes {1 / fastest.speedup:.2f} times as long. Small layers gain "
            "little from kernels. If speed is the goal, try optimization=fast, or time the "
            "benchmark.batch_size that you will use.",
            "slower",
        )
    unsteady = [file.file for file in counted if file.unsteady]
    if unsteady:
        yield Note(
            f"The speed of {' and '.join(unsteady)} stayed unsteady when it was timed again. "
            "Run task=benchmark when the machine is idle.",
            "unsteady",
        )


def _lost_tokens(files: list[FileFigures]) -> Iterator[Note]:
    speeds = [file.tokens for file in files if file.tokens]
    rates = {
        "reads a prompt": [speed.prompt for speed in speeds],
        "generates": [speed.generating for speed in speeds],
    }
    for work, own in rates.items():
        fastest = max(own, key=lambda rate: rate.speedup)
        if fastest.speedup_interval[1] < 1:
            yield Note(
                f"The compressed model {work} more slowly than the float one here: at best, in "
                f"{fastest.backend}, it takes {1 / fastest.speedup:.2f} times as long.",
                "slower",
            )


def _lost_size(result: Result) -> Iterator[Note]:
    if result.packed.bytes >= result.baseline.bytes:
        yield Note(
            "The packed file is no smaller than the float model. task=plan shows what the recipe "
            "does to each module.",
            "not_smaller",
        )
