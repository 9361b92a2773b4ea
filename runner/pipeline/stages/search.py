"""The search from start to end: measure, allocate, check, and write down what was found."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import attrs
from rich import filesize
from torch import nn

from runner.compression.format.file import float_bytes
from runner.compression.recipe.config import (
    FinetuneConfig,
    ModuleOptimizationConfig,
    OptimizationConfig,
)
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.errors import UserError
from runner.pipeline.context import Context
from runner.pipeline.stages.trials import Trials, validation_batches
from runner.runs import results
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.search import latency, record, sensitivity
from runner.search.allocation import Choice, OptionTable
from runner.search.budget_search import SearchResult, Trial, within_bytes, within_drop
from runner.search.cache import MeasurementCache
from runner.search.config import SearchConfig
from runner.search.probes import ProbeData
from runner.search.record import Budget, drop_of
from runner.search.units import Recipes, Unit, open_units
from runner.workload.workload import Workload

log = logging.getLogger(__name__)
# Fine-tuning moves the codes' entropy, and with it the file's size.
_ROOM_FOR_FINETUNING = 0.02
_LEAST_START = 1e-4


@attrs.frozen
class Found:
    """A recipe that keeps the budget without fine-tuning. `file` gives its packed model."""

    recipe: OptimizationConfig
    file: Callable[[], Path]


def folder_of(context: Context) -> Path:
    return context.run.path / "optimization"


def is_recorded(context: Context) -> bool:
    return all((folder_of(context) / name).exists() for name in (record.RECORD, record.RECIPE))


def judged(context: Context, result: results.Result) -> results.Result:
    """The result, with the verdict on its budget if it has one."""
    return record.judged(result, folder_of(context)) if context.search else result


def check(context: Context, model: nn.Module) -> None:
    """Refuse before the training what the search could not work with."""
    if not validation_batches(context):
        raise UserError(
            "optimization=auto checks its budget on validation data, and there is none. Give the "
            "data a validation split, and let trainer.limit_val_batches leave a batch of it."
        )
    if context.workload.data.train is None:
        raise UserError(
            "optimization=auto measures on training batches, but the data has no train_dataloader."
        )
    if not open_units(model, context.recipe):
        raise UserError(
            "optimization=auto has nothing to choose: every module that can be compressed has a "
            "rule of yours, or the model has none. Remove a rule, or choose optimization=none."
        )


@contextmanager
def searched(context: Context, baseline: CheckpointInfo | None) -> Iterator[Found]:
    """Search, or replay the search from its measurements. The trials' files last for the block."""
    scratch = folder_of(context) / ".trials"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        with change_mode(RuntimeMode.DEFAULT):
            yield _search(context, baseline, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _search(context: Context, baseline: CheckpointInfo | None, scratch: Path) -> Found:
    search, score = context.search, context.score
    assert search is not None
    model = context.workload.model(baseline, {}).eval()
    store, units = MeasurementCache.of(context.settings, model), open_units(model, context.recipe)
    recipes, float_size = Recipes(model, context.recipe), float_bytes(model)
    options = sensitivity.measure(model, units, search.rules, _probe_data(context.workload), store)
    if search.minimize == "latency":
        options = latency.timed(
            model,
            units,
            options,
            store,
            example=context.workload.example(context.settings.benchmark.batch_size),
            mode=context.mode,
            threads=context.settings.benchmark.threads,
        )
    del model
    table, trials = OptionTable(options), Trials(context, baseline, store, scratch)
    if not math.isfinite(before := trials.float_score()):
        raise ArithmeticError(f"The float model's validation {score.name} is {before}.")
    budget = Budget(
        max_drop=search.allowed_drop(before), max_bytes=search.max_bytes, minimize=search.minimize
    )

    def attempt(choice: Choice) -> Trial:
        file_bytes, after = trials.check(_recipe(recipes, units, table, choice))
        log.info(
            "A recipe of %s has validation %s %.4f", filesize.decimal(file_bytes), score.name, after
        )
        return Trial(
            choice=choice,
            bytes=file_bytes,
            val_score=after,
            drop=drop_of(before, after, score.mode),
            divergence=table.total(choice, "divergence"),
            layer_ms=table.total(choice, "layer_ms") if search.minimize == "latency" else None,
        )

    log.info("The budget is %s; the float model has validation %s %.4f", budget, score.name, before)
    walk = _walk(context, search, table, attempt, before)
    recipe = _recipe(recipes, units, table, walk.chosen.choice)
    noise = trials.noise(recipe) if walk.met and budget.max_drop is not None else None
    content = {
        "metric": score.name,
        "mode": score.mode,
        "budget": attrs.asdict(budget),
        "met": walk.met,
        "baseline": {"val_score": before, "bytes": float_size},
        "noise": noise,
        "notes": _doubts(budget, noise) if walk.met else [],
        **record.findings(units, table, walk, budget),
    }
    results.write(folder_of(context) / record.RECORD, content)
    if not walk.met:
        raise UserError(_nearest(budget, walk.chosen, score.name))
    return Found(recipe, lambda: trials.file(recipe))


def _probe_data(workload: Workload) -> ProbeData:
    train, calibration = workload.data.train, workload.calibration()
    assert train is not None and calibration is not None
    try:
        has_classes = workload.info.kind != "regression"
    except UserError:  # A LightningModule's batches need not have targets.
        has_classes = False
    outputs = workload.settings.objective.outputs if has_classes else "values"
    return ProbeData(train=train, calibration=calibration, inputs=workload.inputs, outputs=outputs)


def _recipe(
    recipes: Recipes, units: Sequence[Unit], table: OptionTable, choice: Choice
) -> OptimizationConfig:
    rules = (options[index].rule for options, index in zip(table.units, choice, strict=True))
    configs = (ModuleOptimizationConfig.from_dict(rule) if rule else None for rule in rules)
    recipe = recipes.with_choices(dict(zip(units, configs, strict=True)))
    recipe.finetune = FinetuneConfig()
    return recipe


def _walk(
    context: Context,
    search: SearchConfig,
    table: OptionTable,
    attempt: Callable[[Choice], Trial],
    before: float,
) -> SearchResult:
    if (allowed := search.allowed_drop(before)) is not None:
        return within_drop(
            table,
            attempt,
            allowed,
            # For a perplexity, the divergence is about the share by which it grows.
            start=min(max(allowed / (abs(before) or 1.0), _LEAST_START), 1.0),
            goal="layer_ms" if search.minimize == "latency" else "bytes",
            max_bytes=search.max_bytes or math.inf,
        )
    assert search.max_bytes is not None
    rest = context.plan.bytes - table.total(table.least("divergence"), "bytes")
    finetune = context.recipe.finetune
    if finetune.epochs or finetune.from_start:
        tighter = int(search.max_bytes * (1 - _ROOM_FOR_FINETUNING))
        if (walk := within_bytes(table, attempt, tighter, rest=rest)).met:
            return walk
    return within_bytes(table, attempt, search.max_bytes, rest=rest)


def _doubts(budget: Budget, noise: float | None) -> list[str]:
    if budget.max_drop is None or (noise is not None and 2 * noise <= budget.max_drop):
        return []
    why = (
        "its noise can't be told" if noise is None else f"the drop is uncertain by {2 * noise:.2g}"
    )
    return [
        f"The validation set is too small for a budget of {budget.max_drop:.4g}: {why}. On new "
        "data the drop may be larger. Give it more samples, or raise optimization.max_drop."
    ]


def _nearest(budget: Budget, nearest: Trial, metric: str) -> str:
    outcome = f"{nearest.bytes} bytes, with validation {metric} {nearest.val_score:.4f}"
    if budget.max_drop is not None and not nearest.drop <= budget.max_drop:
        return (
            f"optimization.max_drop: {budget.max_drop:.4g} can't be met. Your own rules alone "
            f"give {outcome}. Loosen them, or set the nearest budget that can be met: "
            f"optimization.max_drop={nearest.drop}."
        )
    among = "" if budget.max_drop is None else f" within a drop of {budget.max_drop:.4g}"
    return (
        f"optimization.max_bytes: {budget.max_bytes} can't be met. The smallest file{among} takes "
        f"{outcome}. The nearest budget that can be met is optimization.max_bytes={nearest.bytes}."
    )


def keep(context: Context, found: Found, *, finetuned: bool) -> None:
    """Make the search's model the run's, unless that is `finetuned` and keeps the budget too."""
    folder = folder_of(context)
    content, recipe = record.read(folder), OptimizationConfig.from_dict(found.recipe.as_dict())
    budget = Budget(**content["budget"])
    breaches = []
    if finetuned:
        after = context.evaluate(context.reloaded(), "val").get("score")
        drop = drop_of(content["baseline"]["val_score"], after, context.score.mode)
        breaches = budget.breaches(drop, context.run.packed.stat().st_size, context.score.name)
    if breaches:
        content["notes"].append(
            f"Fine-tuning broke the budget: {' and '.join(breaches)}. "
            "The packed model and the recipe are those from before it."
        )
        results.write(folder / record.RECORD, content)
    if finetuned and not breaches:
        recipe.finetune = context.recipe.finetune
    else:
        found.file().replace(context.run.packed)
    record.write_recipe(folder, recipe, budget)
