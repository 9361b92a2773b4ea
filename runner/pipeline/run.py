"""A whole run, from top to bottom."""

from pathlib import Path

import attrs

from runner.pipeline.context import Context
from runner.pipeline.stages.export import export_run
from runner.pipeline.stages.keep import keep
from runner.pipeline.stages.measure import measure
from runner.pipeline.stages.optimize import optimize
from runner.pipeline.stages.readme import write_readme
from runner.pipeline.stages.train import train
from runner.report.run_table import show_inexact, show_without_kernel
from runner.runs.result import Result
from runner.runs.shared_packing import take_packed


def run_stages(context: Context) -> Result:
    """Train, compress, export and measure. The stages meet in the files of the run directory."""
    run = context.run
    search = context.search
    show_inexact(context.inexact_layers)
    show_without_kernel(context.layers_without_kernel)

    # 1. Train the float model, or go on from its checkpoints.
    checkpoint, trained = train(run, context.fitter)

    # 2. Compress it into model.safetensors, by the recipe or by a search for one. A run that
    #    differs only in its exporters may have that file already. Keep beside it all that
    #    loading it needs.
    take_packed(run, Path(context.settings.output_root), checkpoint)
    packed_model, optimized = optimize(run, checkpoint, context.recipe, search, context.fitter)
    keep(run, packed_model, context.settings, context.workload)

    # 3. Write each exporter's file, from the model as that file gives it back.
    exports = export_run(packed_model, run, context.exporters, context.backends)

    # 4. Score and time each file against the float model.
    result = measure(
        run,
        checkpoint,
        packed_model,
        exports,
        exporters=context.exporters,
        backends=context.backends,
        scorer=context.scorer,
        settings=context.settings,
    )
    if search:
        result = search.with_budget_check(result)

    # 5. Say in the folder what it holds, and how to use the file to ship.
    write_readme(run, packed_model, result, context.exporters, context.settings, context.workload)

    stages = {"train": trained, "optimize": optimized}
    return attrs.evolve(result, stages=stages, trainer_builds=context.trainers.builds)
