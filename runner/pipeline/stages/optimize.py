"""Compress the float model, with or without fine-tuning, into the packed file."""

import logging

import torch
from torch import nn

from runner.compression.format.block_files import BlockFiles
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.compression.tensor.calls import tensors
from runner.data.batches import seed_everything
from runner.exporting.check import output_error
from runner.pipeline.saved_models import SavedModels, save_packed
from runner.pipeline.stages.finetune import finetune, is_finetuned
from runner.pipeline.stages.search import RecipeSearch
from runner.pipeline.stages.trials import compress_float
from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.runs.result import Outcome
from runner.system.atomic import remove
from runner.training.fitter import Fitter
from runner.workload.workload import Workload

log = logging.getLogger(__name__)

# A reloaded model computes the very same. This leaves room for sums in another order.
_SAME_OUTPUTS = 1e-3


def optimize(
    run: RunDirectory,
    baseline: CheckpointInfo | None,
    recipe: OptimizationConfig,
    search: RecipeSearch | None,
    fitter: Fitter,
) -> tuple[nn.Module, Outcome]:
    """Write model.safetensors unless it is there already, and return the model loaded from it.

    `baseline` holds the float model.
    """
    saved_models = SavedModels(run, fitter.workload)
    if run.packed_is_whole() and (search is None or search.is_recorded()):
        return saved_models.packed(), "reused"
    run.update(packed_notes=[])
    if search is None:
        model, outcome = _pack(run, baseline, recipe, fitter)
    else:
        outcome = _search_and_pack(run, baseline, search, fitter)
        model = saved_models.packed()
    run.update(packed=digests.of_file(run.packed))
    remove(run.blocks)
    return model, outcome


def _search_and_pack(
    run: RunDirectory, baseline: CheckpointInfo | None, search: RecipeSearch, fitter: Fitter
) -> Outcome:
    outcome: Outcome = "resumed" if run.search.exists() else "ran"
    with search.running(baseline) as found:
        if is_finetuned(search.own_rules) and not found.is_final:
            recipe = OptimizationConfig.from_dict(found.recipe.as_dict())
            recipe.finetune = search.own_rules.finetune
            finetuned, _ = _pack(run, baseline, recipe, fitter)
            if search.accepts(finetuned, run.packed.stat().st_size):
                search.write_recipe(recipe)
                return outcome
        found.file().replace(run.packed)
        search.write_recipe(found.recipe)
    return outcome


def _pack(
    run: RunDirectory, baseline: CheckpointInfo | None, recipe: OptimizationConfig, fitter: Fitter
) -> tuple[nn.Module, Outcome]:
    """Compress and save the model, and check that the file gives it back."""
    workload = fitter.workload
    outcome: Outcome = "ran"
    if is_finetuned(recipe):
        model, outcome = finetune(run.finetune, baseline, recipe, fitter)
    else:
        log.info("Compressing")
        with change_mode(RuntimeMode.DEFAULT):
            model = workload.models.load(baseline)
            store = BlockFiles(run.blocks, _key_of_blocks(run, baseline))
            run.blocks.mkdir(exist_ok=True)
            compress_float(model, recipe, workload, fitter.trainers.device(), store=store)
    save_packed(model.cpu(), run.packed, workload.data)

    saved_outputs = _repeatable_outputs(model, workload)
    del model
    reloaded = SavedModels(run, workload).packed()
    gap = output_error(_repeatable_outputs(reloaded, workload), saved_outputs)
    if gap > _SAME_OUTPUTS:
        note = (
            f"Loaded from {run.packed.name}, the model's outputs differ by {gap:.1%} from those "
            "before it was saved; the scores are of the loaded one. It has state that its "
            "state_dict lacks: register that as a buffer."
        )
        run.update(packed_notes=[note])
    return reloaded, outcome


def _key_of_blocks(run: RunDirectory, baseline: CheckpointInfo | None) -> str:
    """Name what the blocks are made from. A change of any other input archives them."""
    state = run.state()
    assert state is not None
    weights = baseline and digests.of_file(baseline.path)
    return digests.of_value([fp.of_packing(state.identity), weights])


def _repeatable_outputs(model: nn.Module, workload: Workload) -> list[torch.Tensor]:
    seed_everything(0)  # A model that samples must draw the same numbers each time.
    return tensors(workload.samples.try_model(model))
