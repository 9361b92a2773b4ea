"""Write report.html: one file, which asks the network for nothing. Jinja escapes all its text."""

from collections import Counter
from pathlib import Path
from typing import Any

import attrs
import jinja2
from rich import filesize

from runner.report import comparison, figures, plots
from runner.report.plots import COLOURS, CurveSource, TradeOff
from runner.report.rows import FileRow, Recipe, file_rows, float_row
from runner.report.runs import Run
from runner.runs import fingerprint as fp
from runner.runs.result import Result
from runner.system.atomic import atomic_path

# More columns of settings would push the figures out of view, so they share the first column.
_MOST_SETTING_COLUMNS = 2


@attrs.frozen(kw_only=True)
class Section:
    """The plots and the table of runs that can be compared.

    Attributes:
        shared_settings: what makes them comparable.
        setting_columns, other_settings: the keys in which they differ, with and without a column.
        training_keys: those of the differing keys that a float model has too.
        timed: each way in which they were timed.
    """

    data: str
    metric: str
    shared_settings: dict[str, Any]
    setting_columns: list[str]
    other_settings: list[str]
    training_keys: list[str]
    sample_counts: list[int]
    timed: list[str]
    rows: list[FileRow]
    trade_offs: list[TradeOff]
    trainings: list[CurveSource]


def write_page(runs: list[Run], path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = filesize.decimal
    environment.globals.update(plots=plots, figures=figures)
    pieces = environment.get_template("page.html").generate(
        root=path.parent.resolve().name,
        runs=runs,
        anchors={run.folder: f"run-{number}" for number, run in enumerate(runs)},
        counts=Counter(run.status for run in runs),
        sections=map(_section, comparison.group_comparable(runs)),
    )
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(pieces)


def _section(runs: list[Run]) -> Section:
    differing = comparison.differing_settings(runs)
    keys = [key for key in differing if key not in ("optimization", "seed")]
    training_keys = [key for key in fp.of_training(dict.fromkeys(keys)) if key != "name"]
    setting_columns = keys if len(keys) <= _MOST_SETTING_COLUMNS else []

    recipes = _recipes(runs, keys)
    float_models = _float_models(runs, training_keys, first_number=len(recipes) + 1)
    rows = [row for recipe in recipes for row in file_rows(recipe)]
    rows += [float_row(float_model) for float_model in float_models]

    results = [_result(run) for run in runs]
    races = [result.benchmark for result in results]
    timed = {figures.describe_timing(r.batch_size, r.threads, r.input_shapes) for r in races}
    first = results[0]
    return Section(
        data=runs[0].settings.get("data", "Unknown data"),
        metric=first.metric,
        shared_settings=comparison.comparison_keys(runs[0].settings),
        setting_columns=setting_columns,
        other_settings=[key for key in keys if key not in setting_columns],
        training_keys=training_keys,
        sample_counts=sorted({result.test_samples for result in results if result.test_samples}),
        timed=sorted(timed),
        rows=rows,
        trade_offs=plots.trade_offs(rows, first.metric, first.mode),
        trainings=_trainings(float_models, training_keys),
    )


def _result(run: Run) -> Result:
    assert run.result is not None
    return run.result


def _recipes(runs: list[Run], keys: list[str]) -> list[Recipe]:
    """Group the runs into recipes, numbered from the smallest packed file up."""
    by_size = sorted(runs, key=lambda run: _result(run).packed.bytes)
    groups = comparison.group_by_recipe(by_size)
    # The recipe's name already says what its own keys are.
    label_keys = [key for key in keys if not key.startswith("optimization.")]
    recipes = []
    for index, group in enumerate(groups):
        first = group[0]
        label = _label(str(first.settings.get("optimization", first.folder)), first, label_keys)
        # A colour that several recipes share would mislead.
        colour = f"c{index}" if len(groups) <= COLOURS else "c0"
        recipes.append(Recipe(runs=group, number=index + 1, label=label, colour=colour))
    return recipes


def _float_models(runs: list[Run], keys: list[str], first_number: int) -> list[Recipe]:
    float_models = []
    for number, group in enumerate(comparison.group_by_float_model(runs), first_number):
        label = _label("float", group[0], keys)
        float_models.append(Recipe(runs=group, number=number, label=label, colour="float"))
    return float_models


def _label(beginning: str, run: Run, keys: list[str]) -> str:
    words = [beginning]
    for key in keys:
        if key in run.settings:
            words.append(f"{key.rpartition('.')[2]}={run.settings[key]}")
    return " ".join(words)


def _trainings(float_models: list[Recipe], keys: list[str]) -> list[CurveSource]:
    """List the float models that have training curves, each one's seeds in rising order."""
    sources: list[CurveSource] = []
    for float_model in float_models:
        by_seed = sorted(float_model.runs, key=lambda run: str(run.identity.get("seed")).zfill(20))
        for run in by_seed:
            if run.curves:
                label = _label(f"seed {run.identity.get('seed')}", run, keys)
                sources.append(CurveSource(run, label, f"c{len(sources)}"))
    return sources
