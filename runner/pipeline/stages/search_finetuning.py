"""Decide on the fine-tuning that `optimization=fast` counts on."""

import attrs
from torch import nn

from runner.compression.recipe.config import FinetuneConfig
from runner.search.probes import count_flops
from runner.training.fit import batches_per_epoch
from runner.training.fitter import Fitter
from runner.workload.models import is_lightning

# Unless the user has set `epochs`, a model is fine-tuned if that takes about as long as an export.
# The limits are not in seconds, so that the decision is the same on every machine.
_BRIEF_EPOCHS = 5
_BRIEF_STEPS = 250
_BRIEF_FLOPS = 5e10
# A step runs the student forward and backward, and the teacher.
_PASSES_PER_STEP = 4


@attrs.frozen
class PlannedFinetuning:
    """`most_recipes` may each be trained as `config` says."""

    config: FinetuneConfig
    most_recipes: int


def plan_finetuning(
    given: FinetuneConfig, model: nn.Module, fitter: Fitter, *, epochs_are_open: bool
) -> PlannedFinetuning | None:
    """Complete the user's settings for the float `model`. None means no fine-tuning."""
    settings = fitter.settings
    trained_here = settings.max_epochs > 0 and not is_lightning(model)
    config = given
    # A narrowed network has more to learn than a rounded one, so it gets the whole rate that
    # trained it. For weights from elsewhere that rate is unknown.
    if trained_here and given.lr is None and not given.optimizer:
        config = attrs.evolve(given, lr=settings.optimizer.get("lr"))

    if given.epochs or given.from_start:
        return PlannedFinetuning(config, most_recipes=3)
    if epochs_are_open and trained_here and _is_brief(model, fitter):
        return PlannedFinetuning(attrs.evolve(config, epochs=_BRIEF_EPOCHS), most_recipes=6)
    return None


def _is_brief(model: nn.Module, fitter: Fitter) -> bool:
    train = fitter.workload.data.loaders.train
    calibration = fitter.workload.samples.calibration()
    assert train is not None and calibration is not None
    steps = _BRIEF_EPOCHS * batches_per_epoch(train, fitter.settings.trainer)
    if steps > _BRIEF_STEPS or fitter.is_distributed():
        return False
    step_flops = _PASSES_PER_STEP * count_flops(model, next(iter(calibration)))
    return steps * step_flops <= _BRIEF_FLOPS
