"""Turn one choice of a search into a trial: build its recipe, score it and, for speed, race it."""

import logging
import math
from functools import partial

import attrs
from rich import filesize

from runner.compression.recipe.config import FinetuneConfig, OptimizationConfig
from runner.pipeline.stages.search_space import SearchSpace
from runner.pipeline.stages.trial_races import TrialRaces
from runner.pipeline.stages.trials import Checked, Trials
from runner.search.allocation import Choice
from runner.search.budget import Budget
from runner.search.budget_search import Trial
from runner.search.estimates import codec_of
from runner.search.speed.table import TimedTable
from runner.training.scoring import Score

log = logging.getLogger(__name__)


@attrs.define(kw_only=True)
class Attempts:
    """Each choice is tried once without fine-tuning, and at most once with it.

    Attributes:
        races: None unless the search times whole files.
        confidence: how sure a recipe has to be to keep the drop on new data.
        notes: why recipes could not be exported.
    """

    space: SearchSpace
    trials: Trials
    races: TrialRaces | None
    budget: Budget
    confidence: float
    score: Score
    float_score: float
    notes: list[str] = attrs.field(factory=list)
    _made: dict[tuple[Choice, bool], Trial] = attrs.field(factory=dict)

    def __call__(self, choice: Choice, finetune: FinetuneConfig | None = None) -> Trial:
        key = (choice, finetune is not None)
        if key not in self._made:
            recipe = self.space.recipe(choice, finetune)
            if self.races:
                trial = self._raced(choice, recipe, self.races)
            else:
                trial = self._scored(choice, recipe)
            self._made[key] = attrs.evolve(trial, finetuned=finetune is not None)
            self._log(self._made[key])
        return self._made[key]

    def _scored(self, choice: Choice, recipe: OptimizationConfig) -> Trial:
        checked = self.trials.check(recipe)
        trial = self._with_margin(self._trial(choice, checked.bytes, checked.val_score), checked)
        if self.budget.minimize == "latency":
            return attrs.evolve(trial, layer_ms=self.space.table.total(choice, "layer_ms"))
        return trial

    def _raced(self, choice: Choice, recipe: OptimizationConfig, races: TrialRaces) -> Trial:
        """Take speed and score from the shipped file, and correct the predicted times."""
        raced = races.race(recipe.as_dict(), partial(self.trials.reloaded, recipe), scored=True)
        file_bytes = self.trials.size(recipe)
        if raced.speedup is None:
            self.notes.append(f"A recipe that the search tried can't be exported: {raced.failure}")
            return self._trial(choice, file_bytes, math.nan)

        ms = races.float_time.ms / raced.speedup
        assert isinstance(self.space.table, TimedTable)
        units = enumerate(self.space.units)
        unserved = [position for position, unit in units if not raced.serves(unit)]
        self.space.table.learn(choice, ms, raced.error, unserved)

        val_score = raced.val_score
        if val_score is None:
            val_score = self.trials.check(recipe).val_score
        trial = self._trial(choice, file_bytes, val_score)

        # A runtime rounds in its own way, and the packed file has to keep the budget too.
        max_drop = self.budget.max_drop
        rounds = any(codec_of(rule) for _, rule in recipe.all_rules())
        if rounds and max_drop is not None and trial.drop <= max_drop:
            packed = self.trials.check(recipe)
            packed_drop = self.score.drop(self.float_score, packed.val_score)
            trial = self._with_margin(
                attrs.evolve(trial, drop=max(trial.drop, packed_drop)), packed
            )
        return attrs.evolve(trial, layer_ms=ms, speedup=raced.speedup)

    def _trial(self, choice: Choice, file_bytes: int, val_score: float) -> Trial:
        return Trial(
            choice=choice,
            bytes=file_bytes,
            val_score=val_score,
            drop=self.score.drop(self.float_score, val_score),
            divergence=self.space.table.total(choice, "divergence"),
        )

    def _with_margin(self, trial: Trial, checked: Checked) -> Trial:
        if trial.divergence == 0:  # Only the user's rules are left, so there is no safer recipe.
            return trial
        return attrs.evolve(trial, margin=self.budget.margin(checked.noise, self.confidence))

    def _log(self, trial: Trial) -> None:
        what = f"recipe of {filesize.decimal(trial.bytes)}"
        if trial.finetuned:
            what = f"fine-tuned {what}"
        if trial.speedup:
            what += f", {trial.speedup:.2f} times as fast,"
        log.debug("Trying the widths %s", self.space.widths(trial.choice))
        log.info("A %s has validation %s %.4f", what, self.score.name, trial.val_score)
