"""The search from start to end: measure the options, choose, check, and write down the outcome."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import attrs
from torch import nn

from runner.compression.attached.edits import undone_afterwards
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.passes import apply_passes
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.errors import UserError
from runner.exporting.contract import Exporter
from runner.pipeline.stages.attempts import Attempts
from runner.pipeline.stages.backends import Backends
from runner.pipeline.stages.finetune import is_finetuned
from runner.pipeline.stages.search_finetuning import PlannedFinetuning, plan_finetuning
from runner.pipeline.stages.search_sizes import FormatSizes
from runner.pipeline.stages.search_space import SpaceMeasurer
from runner.pipeline.stages.search_strategy import spend_budget
from runner.pipeline.stages.trial_races import TrialRaces
from runner.pipeline.stages.trials import TrialFinetuning, Trials
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.runs.result import Result
from runner.search import budget_check, record
from runner.search.allocation import OptionTable
from runner.search.budget import Budget
from runner.search.budget_search import cautious_drop
from runner.search.cache import MeasurementCache
from runner.search.config import SearchConfig
from runner.search.speed.table import TimedTable
from runner.search.units import uncovered_units
from runner.training.fitter import Fitter
from runner.training.scorer import Scorer
from runner.workload.origin import original_bytes
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


@attrs.frozen
class FoundRecipe:
    """A recipe that keeps the budget. `file` gives its packed model.

    Attributes:
        is_final: the search has tried the user's fine-tuning itself.
    """

    recipe: OptimizationConfig
    file: Callable[[], Path]
    is_final: bool


@attrs.frozen(kw_only=True)
class RecipeSearch:
    """`optimization=auto` or `optimization=fast` for one run.

    Attributes:
        own_rules: the user's rules, which the search keeps, and their fine-tuning.
        planned_bytes: the predicted size of the file under `own_rules` alone.
    """

    config: SearchConfig
    own_rules: OptimizationConfig
    run: RunDirectory
    fitter: Fitter
    scorer: Scorer
    exporters: Mapping[str, Exporter]
    backends: Backends
    planned_bytes: int

    @property
    def folder(self) -> Path:
        """The folder that gets search.json and recipe.yaml."""
        return self.run.search

    @property
    def workload(self) -> Workload:
        return self.fitter.workload

    def check(self, model: nn.Module) -> None:
        """Refuse before the training what the search could not work with."""
        preset = self.config.preset
        if not self.scorer.batch_count("val"):
            raise UserError(
                f"{preset} checks its budget on validation data, and there is none. Give "
                "the data a validation split, and let trainer.limit_val_batches leave a batch."
            )
        if self.workload.data.loaders.train is None:
            raise UserError(
                f"{preset} measures on training batches, but the data has no train_dataloader."
            )
        with undone_afterwards(model):
            apply_passes(model, None, [self.workload.samples.example(2)])
            units = uncovered_units(model, self.own_rules)
        if not units:
            raise UserError(
                f"{preset} has nothing to choose: every module that can be compressed has "
                "a rule of yours, or the model has none. Remove a rule, or choose "
                "optimization=none."
            )
        if self._sizes:
            file = self._sizes.exporter.file_name
            log.info("The search takes the first exporter's candidates, and the size of %s", file)
        first = next(iter(self.exporters.values()), None)
        if self.config.is_fast and first and not first.backend:
            raise UserError(
                f"exporters: {preset} times the first exporter's file, and {first.file_name} can't "
                "be run here. Put an exporter first whose file can, such as onnx."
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
        if self._sizes:
            file_bytes = self._sizes.of_file(finetuned, self.folder)
        budget = Budget(**content["budget"])
        if budget.max_drop is not None:
            budget = attrs.evolve(budget, max_drop=budget.max_drop - content["margin"])
        breaches = budget.breaches(drop, file_bytes, score.name)
        if breaches:
            content["notes"].append(
                f"Fine-tuning broke the budget or its margin: {' and '.join(breaches)}. "
                "The packed model and the recipe are those from before it."
            )
            record.write(self.folder, content)
        return not breaches

    def write_recipe(self, recipe: OptimizationConfig) -> None:
        budget = Budget(**record.read(self.folder)["budget"])
        record.write_recipe(self.folder, recipe, budget, self.config.preset)

    def with_budget_check(self, result: Result) -> Result:
        """Add whether the budget holds, judged on the result's own figures."""
        assert result.baseline.val_score is not None
        drop = self.scorer.score.drop(result.baseline.val_score, result.optimized.val_score)
        return budget_check.with_budget_check(result, drop, self.folder)

    def _search(self, baseline: CheckpointInfo | None, scratch: Path) -> FoundRecipe:
        score = self.scorer.score
        load_float = partial(self.workload.models.load, baseline)
        self.scorer.compare_with(load_float)

        # 1. Measure what each option does alone.
        model = load_float().eval()
        cache = MeasurementCache.of(self.fitter.settings, model)
        float_size = original_bytes(model)
        planned = self._planned_finetuning(model)
        races = self._races(load_float, cache, scratch)
        measurer = SpaceMeasurer(
            model,
            load_float,
            config=self.config,
            own_rules=self.own_rules,
            backends=self.backends,
            device=self.scorer.device,
            cache=cache,
        )
        space = measurer.by_file(races) if races else measurer.by_layer(self._sizes)
        other_bytes = self._other_bytes(space.options, model, scratch)
        del model, measurer

        # 2. Turn the budget into numbers.
        finetuning = TrialFinetuning(self.fitter, self.run.finetune)
        trials = Trials(
            self.workload,
            self.scorer,
            baseline,
            cache,
            scratch,
            space.channel_stats,
            finetuning,
            self._sizes,
        )
        float_score = trials.float_score()
        budget = self._budget(float_score)

        # 3. Build and score whole recipes, until the best one within the budget is found.
        attempts = Attempts(
            space=space,
            trials=trials,
            races=races,
            budget=budget,
            confidence=self.config.wanted_confidence,
            score=score,
            float_score=float_score,
        )
        found = spend_budget(
            attempts,
            planned,
            is_fast=self.config.is_fast,
            other_bytes=other_bytes,
            is_finetuned_later=is_finetuned(self.own_rules),
        )
        finetune = planned.config if planned and found.chosen.finetuned else None
        recipe = space.recipe(found.chosen.choice, finetune)

        # 4. Write down what was tried, also if nothing keeps the budget.
        noise = None
        drop = cautious_drop(found.chosen, found.trials)
        notes = list(dict.fromkeys([*space.notes, *attempts.notes]))
        if found.met and budget.max_drop is not None:
            noise = trials.check(recipe).noise
            notes += budget.noise_warnings(drop, noise, self.config.wanted_confidence)
        if found.met and planned and not finetune and is_finetuned(self.own_rules):
            notes.append(
                "Fine-tuning gained nothing, so the packed model and the recipe are without it. "
                "Try another optimization.finetune.lr."
            )
        content = {
            "metric": score.name,
            "mode": score.mode,
            "budget": attrs.asdict(budget),
            "met": found.met,
            "baseline": {"val_score": float_score, "bytes": float_size},
            "noise": noise,
            "margin": found.chosen.margin,
            "confidence": budget.confidence(drop, noise),
            "notes": notes,
            **record.findings(space.units, space.timed_options(found.chosen.choice), found, budget),
        }
        if self._sizes:
            content["sized_file"] = self._sizes.exporter.file_name
        if races and isinstance(space.table, TimedTable):
            content["timing"] = attrs.asdict(races.float_time)
            content["widths"] = record.widths(space.groups, space.table, found.chosen.choice)
            content["finetune"] = recipe.as_dict()["finetune"]
        record.write(self.folder, content)
        if not found.met:
            raise UserError(budget.why_unreachable(found.chosen, score.name))
        finetuning.keep_only(recipe)
        return FoundRecipe(recipe, partial(trials.file, recipe), is_final=self.config.is_fast)

    @property
    def _sizes(self) -> FormatSizes | None:
        exporter = self.config.sizing_exporter(self.exporters)
        return FormatSizes(exporter, self.backends) if exporter else None

    def _other_bytes(self, options: OptionTable, model: nn.Module, scratch: Path) -> float:
        """Guess what the file holds besides the weights that the search chooses for."""
        whole = self.planned_bytes
        if self._sizes and self.config.max_bytes:
            whole = self._sizes.of_file(model, scratch)
        return whole - options.total(options.least("divergence"), "bytes")

    def _budget(self, float_score: float) -> Budget:
        name = self.scorer.score.name
        if not math.isfinite(float_score):
            raise ArithmeticError(f"The float model's validation {name} is {float_score}.")
        budget = Budget(
            max_drop=self.config.allowed_drop(float_score),
            max_bytes=self.config.max_bytes,
            min_speedup=self.config.min_speedup,
            minimize="latency" if self.config.is_fast else self.config.minimize,
        )
        log.info(
            "The budget is %s; the float model has validation %s %.4f", budget, name, float_score
        )
        return budget

    def _planned_finetuning(self, model: nn.Module) -> PlannedFinetuning | None:
        """Return the fine-tuning that the search counts on. `auto` counts on none."""
        if not self.config.is_fast:
            return None
        given = self.fitter.settings.optimization.get("finetune") or {}
        is_open = given.get("epochs") is None
        return plan_finetuning(self.own_rules.finetune, model, self.fitter, epochs_are_open=is_open)

    def _races(
        self, load_float: Callable[[], nn.Module], cache: MeasurementCache, scratch: Path
    ) -> TrialRaces | None:
        """Return what times whole files, if the search goes by those."""
        races = TrialRaces(
            settings=self.fitter.settings,
            exporters=self.exporters,
            backends=self.backends,
            scorer=self.scorer,
            cache=cache,
            float_model=load_float,
            folder=scratch,
        )
        if self.config.is_fast:
            return races
        # Torch can time each layer alone, so without an exported file that is done instead.
        wants_file = self.config.minimize == "latency" and self.backends.mode != RuntimeMode.GPU
        if wants_file and self.exporters and races.float_time.file:
            return races
        return None
