"""The search from start to end: measure each module, choose, check, and write down the outcome."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import attrs
from rich import filesize
from torch import nn

from runner.compression.attached.edits import undone_afterwards
from runner.compression.recipe.config import (
    FinetuneConfig,
    ModuleOptimizationConfig,
    OptimizationConfig,
)
from runner.compression.recipe.passes import apply_passes
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.config.settings import Settings
from runner.errors import UserError
from runner.pipeline.stages.trials import Trials
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.result import Result
from runner.search import latency, record, sensitivity
from runner.search.allocation import Choice, OptionTable
from runner.search.budget import Budget
from runner.search.budget_search import SearchResult, Trial, within_bytes, within_drop
from runner.search.cache import MeasurementCache
from runner.search.config import SearchConfig
from runner.search.probes import ProbeData
from runner.search.units import RecipeBuilder, Unit, uncovered_units
from runner.training.scorer import Scorer
from runner.workload.origin import original_bytes
from runner.workload.workload import Workload

log = logging.getLogger(__name__)

# Fine-tuning moves the codes' entropy, and with it the file's size.
_ROOM_FOR_FINETUNING = 0.02
_LEAST_FIRST_DIVERGENCE = 1e-4


@attrs.frozen
class FoundRecipe:
    """A recipe that keeps the budget without fine-tuning. `file` gives its packed model."""

    recipe: OptimizationConfig
    file: Callable[[], Path]


@attrs.frozen(kw_only=True)
class RecipeSearch:
    """`optimization=auto` for one run.

    Attributes:
        own_rules: the user's rules, which the search keeps, and their fine-tuning.
        folder: gets search.json and recipe.yaml.
        planned_bytes: the predicted size of the file under `own_rules` alone.
    """

    config: SearchConfig
    own_rules: OptimizationConfig
    settings: Settings
    mode: RuntimeMode
    folder: Path
    workload: Workload
    scorer: Scorer
    planned_bytes: int

    def check(self, model: nn.Module) -> None:
        """Refuse before the training what the search could not work with."""
        if not self.scorer.batch_count("val"):
            raise UserError(
                "optimization=auto checks its budget on validation data, and there is none. Give "
                "the data a validation split, and let trainer.limit_val_batches leave a batch."
            )
        if self.workload.data.loaders.train is None:
            raise UserError(
                "optimization=auto measures on training batches, but the data has no "
                "train_dataloader."
            )
        with undone_afterwards(model):
            apply_passes(model, None, [self.workload.samples.example(2)])
            units = uncovered_units(model, self.own_rules)
        if not units:
            raise UserError(
                "optimization=auto has nothing to choose: every module that can be compressed has "
                "a rule of yours, or the model has none. Remove a rule, or choose "
                "optimization=none."
            )

    def is_recorded(self) -> bool:
        return all((self.folder / name).exists() for name in (record.RECORD, record.RECIPE))

    @contextmanager
    def running(self, baseline: CheckpointInfo | None) -> Iterator[FoundRecipe]:
        """Search, or replay the search from its cache. The trials' files last for the block."""
        scratch = self.folder / ".trials"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            with change_mode(RuntimeMode.DEFAULT):
                yield self._search(baseline, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def accepts(self, finetuned: nn.Module, file_bytes: int) -> bool:
        """Whether the fine-tuned model keeps the budget too. If not, the record says so."""
        content = record.read(self.folder)
        score = self.scorer.score
        drop = score.drop(content["baseline"]["val_score"], self.scorer.validation_score(finetuned))
        breaches = Budget(**content["budget"]).breaches(drop, file_bytes, score.name)
        if breaches:
            content["notes"].append(
                f"Fine-tuning broke the budget: {' and '.join(breaches)}. "
                "The packed model and the recipe are those from before it."
            )
            record.write(self.folder, content)
        return not breaches

    def write_recipe(self, recipe: OptimizationConfig) -> None:
        record.write_recipe(self.folder, recipe, Budget(**record.read(self.folder)["budget"]))

    def with_budget_check(self, result: Result) -> Result:
        """Add whether the budget holds, judged on the result's own figures."""
        assert result.baseline.val_score is not None
        drop = self.scorer.score.drop(result.baseline.val_score, result.optimized.val_score)
        return record.with_budget_check(result, drop, self.folder)

    def _search(self, baseline: CheckpointInfo | None, scratch: Path) -> FoundRecipe:
        score = self.scorer.score

        # 1. Measure what each candidate does to each unit alone.
        model = self.workload.models.load(baseline).eval()
        cache = MeasurementCache.of(self.settings, model)
        float_size = original_bytes(model)
        apply_passes(model, None, [self.workload.samples.example(2)])
        units = uncovered_units(model, self.own_rules)
        recipes = RecipeBuilder(model, self.own_rules)
        table = self._measure_options(model, units, cache)
        del model

        # 2. Turn the budget into numbers.
        self.scorer.compare_with(partial(self.workload.models.load, baseline))
        trials = Trials(self.workload, self.scorer, baseline, cache, scratch)
        float_score = trials.float_score()
        if not math.isfinite(float_score):
            raise ArithmeticError(f"The float model's validation {score.name} is {float_score}.")
        budget = Budget(
            max_drop=self.config.allowed_drop(float_score),
            max_bytes=self.config.max_bytes,
            minimize=self.config.minimize,
        )
        log.info(
            "The budget is %s; the float model has validation %s %.4f",
            budget,
            score.name,
            float_score,
        )

        # 3. Build and score whole recipes, until the best one within the budget is found.
        recipe_of = partial(_recipe, recipes, units, table)

        def attempt(choice: Choice) -> Trial:
            file_bytes, val_score = trials.check(recipe_of(choice))
            size = filesize.decimal(file_bytes)
            log.info("A recipe of %s has validation %s %.4f", size, score.name, val_score)
            layer_ms = None
            if budget.minimize == "latency":
                layer_ms = table.total(choice, "layer_ms")
            return Trial(
                choice=choice,
                bytes=file_bytes,
                val_score=val_score,
                drop=score.drop(float_score, val_score),
                divergence=table.total(choice, "divergence"),
                layer_ms=layer_ms,
            )

        found = self._search_budget(table, attempt, budget, float_score)
        recipe = recipe_of(found.chosen.choice)

        # 4. Write down what was tried, also if nothing keeps the budget.
        noise = None
        notes = []
        if found.met and budget.max_drop is not None:
            noise = trials.noise(recipe)
            notes = budget.noise_warnings(noise)
        content = {
            "metric": score.name,
            "mode": score.mode,
            "budget": attrs.asdict(budget),
            "met": found.met,
            "baseline": {"val_score": float_score, "bytes": float_size},
            "noise": noise,
            "notes": notes,
            **record.findings(units, table, found, budget),
        }
        record.write(self.folder, content)
        if not found.met:
            raise UserError(budget.why_unreachable(found.chosen, score.name))
        return FoundRecipe(recipe, partial(trials.file, recipe))

    def _measure_options(
        self, model: nn.Module, units: Sequence[Unit], cache: MeasurementCache
    ) -> OptionTable:
        workload = self.workload
        train = workload.data.loaders.train
        device = self.scorer.device
        calibration = workload.samples.calibration(device)
        assert train is not None and calibration is not None
        data = ProbeData(
            train=train,
            calibration=calibration,
            inputs=partial(workload.samples.inputs, device=device),
            outputs=workload.task.objective.form,
        )
        options = sensitivity.measure(model.to(device), units, self.config.rules, data, cache)
        if self.config.minimize == "latency":
            benchmark = self.settings.benchmark
            options = latency.add_layer_times(
                model.cpu(),
                units,
                options,
                cache,
                example=workload.samples.timed_example(benchmark.batch_size),
                mode=self.mode,
                threads=benchmark.threads,
            )
        return OptionTable(options)

    def _search_budget(
        self,
        table: OptionTable,
        attempt: Callable[[Choice], Trial],
        budget: Budget,
        float_score: float,
    ) -> SearchResult:
        if budget.max_drop is not None:
            # For a perplexity, the divergence is about the share by which it grows.
            share = budget.max_drop / (abs(float_score) or 1.0)
            return within_drop(
                table,
                attempt,
                budget.max_drop,
                start=min(max(share, _LEAST_FIRST_DIVERGENCE), 1.0),
                goal={"size": "bytes", "latency": "layer_ms"}[budget.minimize],
                max_bytes=budget.max_bytes or math.inf,
            )

        assert budget.max_bytes is not None
        other_bytes = self.planned_bytes - table.total(table.least("divergence"), "bytes")
        finetune = self.own_rules.finetune
        if finetune.epochs or finetune.from_start:
            tighter = int(budget.max_bytes * (1 - _ROOM_FOR_FINETUNING))
            found = within_bytes(table, attempt, tighter, overhead_bytes=other_bytes)
            if found.met:
                return found
        return within_bytes(table, attempt, budget.max_bytes, overhead_bytes=other_bytes)


def _recipe(
    recipes: RecipeBuilder, units: Sequence[Unit], table: OptionTable, choice: Choice
) -> OptimizationConfig:
    """Join one choice for each unit to the user's rules, without their fine-tuning."""
    chosen: dict[Unit, ModuleOptimizationConfig | None] = dict.fromkeys(units)
    for unit, options, index in zip(units, table.units, choice, strict=True):
        rule = options[index].rule
        if rule:
            chosen[unit] = ModuleOptimizationConfig.from_dict(rule)
    recipe = recipes.with_choices(chosen)
    recipe.finetune = FinetuneConfig()
    return recipe
